"""This package decides whether a host and its cards can run their part of a plan, before any weights load.

It may import `host`.
"""
