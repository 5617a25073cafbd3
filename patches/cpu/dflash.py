"""This module replaces two of vLLM's compiled operators with PyTorch, for a DFlash drafter's keys and values."""

from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding


def rms_norm(out: Tensor, inputs: Tensor, weight: Tensor, epsilon: float) -> None:
    """A `weight` of two dimensions has a row for each layer, which is then the first axis of `inputs`."""
    weights = weight if weight.ndim == 1 else weight[:, None, None]
    out.copy_(functional.rms_norm(inputs, inputs.shape[-1:], eps=epsilon) * weights)


def rotate_keys(positions: Tensor, keys: Tensor, others: None, head_size: int, cos_sin: Tensor, is_neox: bool) -> None:
    sizes = (head_size, cos_sin.shape[1])
    keys.copy_(RotaryEmbedding.forward_static(positions, keys, None, *sizes, cos_sin, is_neox)[0])
