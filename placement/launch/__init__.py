"""This package turns a plan into vLLM's flags and each rank's environment.

It may import `search` and everything below it.
"""
