"""These kernels write the KV cache, prepare queries and compute sparse attention over the tokens that the indexer
chose.

It may import the modules of `kernels`, but not `experts`.
"""
