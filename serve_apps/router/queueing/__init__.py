"""This package decides when a request may run and on which replica, from free KV cache, priorities and power.

It may import `requests` and `protocol`.
"""
