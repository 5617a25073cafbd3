"""Sparse attention on the portable kernels, as vLLM layers and a vLLM backend."""
