"""This package fetches checkpoints, converts, verifies and splits those of GLM-5, and writes small random ones.

The *source* is a checkpoint with NVFP4 routed experts from NVIDIA's ModelOpt. The *hybrid* is what `convert` makes of
it: a compressed-tensors checkpoint with the same experts, and INT8 attention projections and other MLPs.

It may import `serve_apps`, `cluster`, `patches`, `placement` and `common`. The command line imports `folder`, `hub`,
`lists`, `progress` and `units` at start-up, so those must work without torch.
"""
