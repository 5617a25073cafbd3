"""This package benchmarks one real-size stage with random weights: its speed, and the size of its KV cache.

It may import the modules of `bench`, the plugin and vLLM.
"""
