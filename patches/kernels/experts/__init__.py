"""These kernels route tokens to their experts, and multiply them by the experts' NVFP4, INT4, EXL3 or INT8 weights.

The package may import the modules of `kernels`, but not `attention`.
"""
