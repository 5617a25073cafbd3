"""This package holds the host checks that need CUDA or vLLM. Each module's `check` yields (level, message) pairs.

It may import `worker`, the layers below that, `placement` and vLLM.
"""
