"""This package holds what the router and the replicas agree on: the TCP link, API errors and the service's settings.

It may import `cluster`, `placement` and `common`.
"""
