"""This package reads a client's request and writes its reply.

`keys` identifies the client, `bodies` reads the body, `parsing` extracts what the queue needs, and `affinity` hashes
the prompt's prefixes. `reply` writes the answer, with errors and heartbeats in the format that `apis` gives.

It may import `protocol`.
"""
