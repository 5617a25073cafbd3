"""This package reads a client's request and follows its reply: API keys, bodies, prompt prefixes and token counts.

It may import `protocol`.
"""
