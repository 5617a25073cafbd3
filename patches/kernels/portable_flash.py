"""Export the launchers under the names that `reference_flash` uses, so that a caller can take either module."""

from rigserve.patches.kernels.attention.pools import expand_pools, write_pooled_keys
from rigserve.patches.kernels.snapshots import copy_states
from rigserve.patches.kernels.streams import mix_streams, spread_output

__all__ = ["copy_states", "expand_pools", "mix_streams", "spread_output", "write_pooled_keys"]
