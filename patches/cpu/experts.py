"""This module runs unquantised routed experts in PyTorch, in place of vLLM's CPU extension."""

import torch
from torch import Tensor
from torch.nn import functional

swiglu_limit = torch.inf
"""A rank sets this once if its model clamps the inputs of SwiGLU, which vLLM does not pass to its CPU extension."""


def keep_weight(weight: Tensor, isa: str) -> Tensor:
    """Replace vLLM's `cpu_prepack_moe_weight`, and leave the weight's layout as it is."""
    return weight.data


def run_experts(
    out: Tensor,
    tokens: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
    isa: str,
    skip_weighted: bool = False,
) -> None:
    """Replace vLLM's `cpu_fused_moe`: write the weighted sum of each token's experts to `out`."""
    if activation != "silu" or gate_up_bias is not None or down_bias is not None or skip_weighted:
        raise ValueError("the CPU engine has only SiLU experts without biases")
    total = torch.zeros_like(tokens)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        rows, places = (topk_ids == expert).nonzero(as_tuple=True)
        gate, up = functional.linear(tokens[rows], gate_up[expert]).chunk(2, -1)
        gate, up = gate.clamp(max=swiglu_limit), up.clamp(-swiglu_limit, swiglu_limit)
        total.index_add_(
            0, rows, functional.linear(functional.silu(gate) * up, down[expert]) * topk_weights[rows, places, None]
        )
    out.copy_(total)
