"""This package talks to the server under test: it sends prompts, times streams and reads counters.

It may import `validate.results`.
"""
