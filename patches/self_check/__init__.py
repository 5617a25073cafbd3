"""Checks that need CUDA or vLLM. Each gives pairs of a level and a message."""
