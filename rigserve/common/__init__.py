"""This package holds the errors that users see, and reads and writes their text and YAML files.

It may import nothing else of rigserve.
"""
