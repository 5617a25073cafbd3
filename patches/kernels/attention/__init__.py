"""These kernels write the KV cache, prepare queries and compute sparse attention over the keys that the indexer chose.

The package may import the modules of `kernels`, but not `experts`.
"""
