"""This package writes a small GLM-5 checkpoint with random weights, for tests and trial runs.

It takes tensor shapes from `placement.models` and `checkpoint.schema`, and NVFP4 packing from `patches.weights`.
"""
