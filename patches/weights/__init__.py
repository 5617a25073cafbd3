"""This package decides how weights are held and multiplied: EXL3 experts, the quantised drafter and Marlin's layers.

Of `patches`, it may import `kernels` and the other layers that .importlinter lists below it. It may also import vLLM,
`placement` and `common`.
"""
