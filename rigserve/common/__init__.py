"""This package defines the errors that users see, reads and writes their files, and holds a few small helpers.

It imports nothing else from rigserve, and no Ray, torch or vLLM.
"""
