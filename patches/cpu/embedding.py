"""This module redoes vLLM's two embedding kernels in PyTorch.

They run one program for each token, so in Triton's interpreter they would take most of a prefill's time. Each function
takes its kernel's arguments in order.
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import rms_norm


def _normed(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(rows.float(), weight.shape, weight.float(), eps)


def _embed(
    ids: Tensor, table: Tensor, stride: int, out: Tensor, normed: Tensor, weight: Tensor, eps: float, *_: Any, **__: Any
) -> None:
    """Look up each token. `normed` is `out` itself if the caller wants no norm."""
    out.copy_(table[ids])
    if normed is not out:
        normed.copy_(_normed(out, weight, eps))


def _embed_for_mtp(
    positions: Tensor,
    ids: Tensor,
    table: Tensor,
    table_stride: int,
    hidden: Tensor,
    hidden_stride: int,
    embedding_weight: Tensor,
    hidden_weight: Tensor,
    eps: float,
    out: Tensor,
    *_: Any,
) -> None:
    """Put each token's normed embedding, which is zero at position 0, beside the normed hidden state."""
    embedded, previous = out.chunk(2, 1)
    embedded.copy_(_normed(table[ids.view(-1)] * (positions != 0)[:, None], embedding_weight, eps))
    previous.copy_(_normed(hidden, hidden_weight, eps))


EMBEDDING = {
    "vllm.model_executor.layers.fused_embed_norm._fused_embed_norm_kernel": _embed,
    "vllm.model_executor.layers.fused_embed_norm._fused_embed_eh_norm_kernel": _embed_for_mtp,
}
