"""This package turns what the official SDKs and the coding agents send into what vLLM accepts.

`chat`, `responses` and `messages` each adapt one API's requests, with the rules that `common` holds for all three.
None changes its argument, and each passes on whatever it does not know, for vLLM to accept or refuse. `answers`
rewrites a reply where the request was changed.

It may import `protocol`.
"""
