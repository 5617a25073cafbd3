"""This package starts or joins a Ray cluster, surveys its hosts and claims their cards.

It may import `host`.
"""
