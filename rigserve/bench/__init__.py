"""This package holds the benchmarks. Most time our code beside its peer, the code that it replaces, in one run.

It may import every package except `cli`, `configs`, `operate` and `validate`.
"""
