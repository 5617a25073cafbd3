"""This package shows the router's state as Prometheus metrics, as JSON and as the status page.

It may import `queueing`, `requests` and `protocol`.
"""
