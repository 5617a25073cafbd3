"""A layer of EXL3 experts beside Marlin's NVFP4 ones, at the shapes of one TP4 rank of GLM-5."""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.scalar_type import scalar_types

from patches.kernels.exl3.portable import run_experts
from patches.kernels.exl3.reference import Experts
from patches.weights.repack import repack_nvfp4
from rigserve.bench.results import Row
from rigserve.bench.timing import median_us

EXPERTS, PICKS, HIDDEN, WIDTH, BITS = 256, 8, 6144, 512, 3
_SETS = 8


def _exl3() -> Experts:
    trellises = torch.randint(-(2**15), 2**15, (3 * EXPERTS, HIDDEN * WIDTH // 256, 16 * BITS), dtype=torch.int16)
    vectors = (torch.randn(EXPERTS, *shape).half() / 8 for shape in ((2, HIDDEN), (3, WIDTH), (HIDDEN,)))
    return Experts.pack(trellises.unbind(), *vectors)


def _nvfp4() -> dict[str, torch.Tensor]:
    stored: tuple[Any, ...] = ()
    for rows, columns in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)):
        values = torch.randint(256, (EXPERTS, rows, columns // 2), dtype=torch.uint8)
        scales = torch.ones(EXPERTS, rows, columns // 16, dtype=torch.float8_e4m3fn)
        stored += (values, scales, torch.full((EXPERTS,), 0.01))
    layer = SimpleNamespace(hidden_size=HIDDEN, intermediate_size_per_partition=WIDTH, params_dtype=torch.bfloat16)
    names = ("w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2")
    return dict(zip(names, repack_nvfp4(layer, *(*stored, True)), strict=True))


def measure() -> Iterator[Row]:
    exl3 = _exl3()
    marlin = partial(fused_marlin_moe, **_nvfp4(), bias1=None, bias2=None, quant_type_id=scalar_types.float4_e2m1f.id)
    for count, sets in ((2, _SETS), (16, _SETS), (2048, 1)):
        tokens, shares = torch.randn(count, HIDDEN, dtype=torch.bfloat16), torch.rand(count, PICKS)
        routings = torch.rand(sets, count, EXPERTS).argsort()[..., :PICKS].int().contiguous()
        ours = [partial(run_experts, tokens, shares, chosen, exl3) for chosen in routings]
        peers = [partial(marlin, tokens, topk_weights=shares, topk_ids=chosen) for chosen in routings]
        touched = sum(len(chosen.unique()) for chosen in routings) / sets
        nbytes = touched * exl3.words.nbytes / EXPERTS
        yield Row(f"EXL3 experts, {count:,} tokens", median_us(ours), "Marlin NVFP4", median_us(peers), nbytes)
