"""Unquantised routed experts in PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional


def keep_weight(weight: Tensor, isa: str) -> Tensor:
    return weight.data


def run_experts(
    out: Tensor,
    tokens: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    shares: Tensor,
    chosen: Tensor,
    activation: str,
    isa: str,
    skip_weighted: bool = False,
) -> None:
    if activation != "silu" or gate_up_bias is not None or down_bias is not None or skip_weighted:
        raise ValueError("the CPU engine has only SiLU experts without biases")
    total = torch.zeros_like(tokens)
    for expert in chosen[chosen >= 0].unique().tolist():
        rows, places = (chosen == expert).nonzero(as_tuple=True)
        gate, up = functional.linear(tokens[rows], gate_up[expert]).chunk(2, -1)
        total.index_add_(
            0, rows, functional.linear(functional.silu(gate) * up, down[expert]) * shares[rows, places, None]
        )
    out.copy_(total)
