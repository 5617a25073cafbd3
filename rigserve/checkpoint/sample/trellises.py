"""Give the sample EXL3 experts. Any bit pattern is a valid trellis, so each is drawn at random and not encoded."""

import re
from typing import Any

import torch
from torch import Tensor

from rigserve.placement.models import exl3
from rigserve.placement.models.exl3 import Exl3

_EXPERT = re.compile(r"(model\.layers\.(\d+)\.mlp\.experts)\.(\d+)\.(\w+)\.weight")
_CODEBOOK_RMS = 1.24


def config_for(format: Exl3, width: int) -> dict[str, Any]:
    """Return the config entries for EXL3 experts, widened if necessary so that each rank gets a whole block."""
    return {exl3.KEY: format.model_dump(), "moe_intermediate_size": max(width, exl3.BLOCK * format.tp)}


def replace_experts(weights: dict[str, Tensor], format: Exl3, layers: int, seed: int) -> dict[str, Tensor]:
    """Return the weights with random EXL3 tensors in place of the routed experts.

    Every third expert has 4 bits, and the rest have 3. The MTP layer's are replaced only if rotations are shared.
    """
    generator, replaced = torch.Generator().manual_seed(seed), {}

    def signs(count: int, size: float) -> Tensor:
        return (torch.randn(count, generator=generator).sign() * size).half()

    for name, weight in weights.items():
        match = _EXPERT.fullmatch(name)
        if not match or (int(match[2]) == layers and not format.shared):
            replaced[name] = weight
            continue
        experts, _, expert, projection = match.groups()
        down, bits = projection == "down_proj", 3 if int(expert) % 3 else 4
        hidden, width = weight.shape if down else weight.T.shape
        tiles = (hidden // exl3.TILE, width // format.tp // exl3.TILE)[:: -1 if down else 1]
        for rank in range(format.tp):
            own = f"{experts}.{expert}.{projection}.rank{rank}"
            outer = f"{experts}.shared_h.{projection}.rank{rank}" if format.shared else own
            replaced |= {
                f"{own}.trellis": torch.randint(-(2**15), 2**15, (*tiles, 16 * bits), generator=generator).short(),
                f"{own}.mcg": torch.tensor(exl3.MULTIPLIER).int(),
                f"{own}.{'suh' if down else 'svh'}": signs(width // format.tp, weight.float().std() / _CODEBOOK_RMS),
                f"{outer}.{'svh' if down else 'suh'}": signs(hidden, 1),
            }
    return replaced
