"""This package defines the `rigserve` command. It may import every other package.

A command imports Ray, torch and vLLM only when it runs, so that the base install works without them.
"""
