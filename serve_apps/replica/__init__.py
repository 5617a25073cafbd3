"""This package is the engine deployment. A replica claims cards, starts vLLM on them, serves the link and supervises
both.

It may import `protocol` and vLLM's server, but not `router`.
"""
