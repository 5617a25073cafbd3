"""This package sizes vLLM's offload of the KV cache to host memory for a pipeline.

It may import the rest of the plugin, and vLLM.
"""
