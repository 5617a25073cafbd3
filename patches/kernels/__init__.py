"""This package holds the portable Triton kernels for GLM-5: DeepSeek sparse attention (DSA), experts and projections.

They use nothing that sm_80 lacks, never read a result back to the host, and form cache addresses in 64 bits. `portable`
exports the launchers for attention, the indexer and the router. `reference` defines each of those in PyTorch under the
same name, and holds its contract.

Each kernel's docstring gives its grid and its tensors. A tensor is contiguous unless its entry names a stride, and
strides count elements. An entry with no dtype is in the activations' dtype. A *program* is Triton's word for a thread
block.

The package may import torch, Triton, `patches.swap`, `placement` and `common`, but neither vLLM nor Ray.
"""
