"""This package reads checkpoints.

`stage` may import `weights`, the layers below that, `placement` and vLLM. `reader` imports none of them, so that the
checkpoint tools can share it.
"""
