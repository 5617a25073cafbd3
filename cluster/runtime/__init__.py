"""This package starts or joins a Ray cluster, surveys its hosts and claims their cards.

Within `cluster`, it may import `host` and `state`.
"""
