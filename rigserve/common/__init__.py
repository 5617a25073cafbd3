"""This package defines the errors that users see, and reads and writes their text, JSON and YAML files.

It imports nothing else from rigserve, and no Ray, torch or vLLM.
"""
