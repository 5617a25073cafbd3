"""This package reads a client's request and writes its reply.

`keys` identifies the client, `bodies` reads the body, `encodings` expands it, `parsing` extracts what the queue needs,
and `affinity` hashes the prompt's prefixes. `reply` writes the answer, with errors and heartbeats in the format that
`apis` gives, and with the CORS headers from `origins`.

It may import `adapting` and `protocol`.
"""
