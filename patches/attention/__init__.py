"""This package runs sparse attention on the portable kernels, as vLLM layers and a vLLM attention backend.

Of `patches`, it may import `kernels`, `stage` and the other layers that .importlinter lists below it. It may also
import vLLM, `placement` and `common`.
"""
