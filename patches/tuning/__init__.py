"""This package finds the fastest variant of each tunable kernel on one card.

It times with CUDA events, and needs no profiler. Of `patches`, it may import `kernels`, `weights` and the other layers
that .importlinter lists below it. It may also import vLLM, `placement` and `common`.
"""
