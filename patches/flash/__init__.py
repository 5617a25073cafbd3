"""This package runs GLM-5.3-Flash on the portable kernels and as a pipeline, through subclasses of vLLM's layers.

Of `patches`, it may import `attention`, `kernels` and the other layers that .importlinter lists below it. It may also
import vLLM, `placement` and `common`.
"""
