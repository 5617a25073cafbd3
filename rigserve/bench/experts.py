"""A layer of EXL3 experts beside Marlin's NVFP4 ones, at the shapes of one TP4 rank of GLM-5."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.scalar_type import scalar_types

from patches.kernels.exl3.portable import run_experts
from patches.kernels.exl3.reference import Experts
from patches.kernels.experts import Weights
from patches.weights.repack import repack_nvfp4
from rigserve.bench.results import Row
from rigserve.bench.timing import median_us

EXPERTS, PICKS, HIDDEN, WIDTH, BITS = 256, 8, 6144, 512, 3
_SETS = 8


def _exl3() -> Experts:
    trellises = torch.randint(-(2**15), 2**15, (3 * EXPERTS, HIDDEN * WIDTH // 256, 16 * BITS), dtype=torch.int16)
    vectors = (torch.randn(EXPERTS, *shape).half() / 8 for shape in ((2, HIDDEN), (3, WIDTH), (HIDDEN,)))
    return Experts.pack(trellises.unbind(), *vectors)


def nvfp4_layer(width: int) -> tuple[Weights, Weights]:
    stored: tuple[Any, ...] = ()
    for rows, columns in ((2 * width, HIDDEN), (HIDDEN, width)):
        values = torch.randint(256, (EXPERTS, rows, columns // 2), dtype=torch.uint8)
        scales = torch.randint(0x30, 0x40, (EXPERTS, rows, columns // 16), dtype=torch.uint8)  # From 0.5 to 2.
        stored += (values, scales.view(torch.float8_e4m3fn), (torch.rand(EXPERTS) + 0.5) / 100)
    layer = SimpleNamespace(hidden_size=HIDDEN, intermediate_size_per_partition=width, params_dtype=torch.bfloat16)
    laid_out = repack_nvfp4(layer, *(*stored, True))
    return Weights(*laid_out[:3]), Weights(*laid_out[3:])


def run_marlin(
    tokens: torch.Tensor, shares: torch.Tensor, chosen: torch.Tensor, weights: tuple[Weights, Weights]
) -> torch.Tensor:
    first, second = weights
    return fused_marlin_moe(
        *(tokens, first.words, second.words, None, None, first.scales, second.scales, shares, chosen),
        quant_type_id=scalar_types.float4_e2m1f.id,
        global_scale1=first.multipliers,
        global_scale2=second.multipliers,
        moe_sum=lambda results, out, *unused: ops.moe_sum(results, out) or out,  # As serving does.
    )


def routed(count: int, sets: int = _SETS) -> tuple[list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]], float]:
    """Batches of tokens, shares and choices, and how many experts a batch touches."""
    tokens, shares = torch.randn(count, HIDDEN, dtype=torch.bfloat16), torch.rand(count, PICKS)
    routings = torch.rand(sets, count, EXPERTS).argsort()[..., :PICKS].int().contiguous()
    return [(tokens, shares, chosen) for chosen in routings], sum(len(chosen.unique()) for chosen in routings) / sets


def measure() -> Iterator[Row]:
    exl3, nvfp4 = _exl3(), nvfp4_layer(WIDTH)
    for count, sets in ((2, _SETS), (16, _SETS), (2048, 1)):
        batches, touched = routed(count, sets)
        ours = median_us([partial(run_experts, *batch, exl3) for batch in batches])
        peer = median_us([partial(run_marlin, *batch, nvfp4) for batch in batches])
        yield Row(f"EXL3 experts, {count:,} tokens", ours, "Marlin NVFP4", peer, touched * exl3.words.nbytes / EXPERTS)
