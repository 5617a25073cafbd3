"""Portable kernels for DeepSeek sparse attention (DSA), which GLM-5 uses.

They use nothing that sm_80 lacks, never read a result back to the host, and form cache addresses in 64 bits.
`reference` defines each one in PyTorch under the same name, and holds its contract. This package needs torch and
Triton but not vLLM.
"""
