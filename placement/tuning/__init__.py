"""This package says which kernel shapes a plan needs tuned, and defines the file in which a host keeps the result.

It may import `search` and everything below it.
"""
