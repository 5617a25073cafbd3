"""This package runs sparse attention and its decoder layer on the portable kernels, as vLLM layers and a backend.

Of `patches`, it may import `kernels`, `stage` and the other layers that .importlinter lists below it. It may also
import vLLM, `placement` and `common`.
"""
