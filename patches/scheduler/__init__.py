"""This package holds our scheduler (`pipeline`) and its policies. docs/scheduling.md explains each policy.

It may import `pipespec`, `reasoning`, the lower layers of the plugin, and vLLM.
"""
