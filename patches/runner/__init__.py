"""This package runs one step on one stage, and passes its hidden states to the next stage.

It may import `reasoning`, `swap`, vLLM and Ray core.
"""
