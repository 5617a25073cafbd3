"""This package keeps a request for structured output from stopping while the model is still reasoning.

It may import vLLM, and nothing else of the plugin.
"""
