"""This package writes a small GLM-5 checkpoint with random weights, for tests and rehearsals.

It may import `checkpoint.schema` and the plugin's reference kernels.
"""
