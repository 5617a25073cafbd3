"""This package runs routed experts in the EXL3 format, which exllamav3 defines.

`reference` holds the format and the contract, `products` the matrix kernel for decode, `grouped` the one for prefill,
and `portable` a whole layer. The package may import `experts.pairs`, the modules of `kernels`, and `placement`.
"""
