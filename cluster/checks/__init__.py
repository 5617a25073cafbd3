"""This package decides whether a host and its cards can run their part of a plan, before any weights load.

Within `cluster`, it may import `host` and `state`.
"""
