"""This package decides when a request may run and on which replica, from free KV cache, priorities and power.

`pool` tracks a model's replicas, `admission` is its queue, and `capacity` says what fits on a replica. `sharing`
counts the prefixes that running requests have in common. `power` slows admission near the power limit, and `sensors`
reads the cards.

It may import `requests` and `protocol`.
"""
