"""These kernels multiply tokens by their routed experts' quantised weights, in NVFP4 and in EXL3.

The package may import the modules of `kernels`, but not `attention`.
"""
