"""Time a layer of EXL3 experts against Marlin's NVFP4 experts, at the shapes of one TP4 rank of GLM-5."""

from collections.abc import Iterator
from functools import partial

import torch

from rigserve.patches.kernels.experts.exl3.portable import run_experts
from rigserve.patches.kernels.experts.exl3.reference import Experts
from rigserve.patches.tuning.inputs import expert_layer, routed, run_marlin
from rigserve.patches.tuning.timing import KernelTiming, median_us
from rigserve.placement.tuning.workload import ExpertShape

EXPERTS, HIDDEN, WIDTH, BITS = 256, 6144, 512, 3
SHAPE = ExpertShape(experts=EXPERTS, per_token=8, hidden=HIDDEN, width=WIDTH)
_SETS = 8


def _exl3() -> Experts:
    trellises = torch.randint(-(2**15), 2**15, (3 * EXPERTS, HIDDEN * WIDTH // 256, 16 * BITS), dtype=torch.int16)
    vectors = (torch.randn(EXPERTS, *shape).half() / 8 for shape in ((2, HIDDEN), (3, WIDTH), (HIDDEN,)))
    return Experts.pack(trellises.unbind(), *vectors)


def measure() -> Iterator[KernelTiming]:
    exl3, nvfp4 = _exl3(), expert_layer(SHAPE)
    for count, sets in ((2, _SETS), (16, _SETS), (2048, 1)):
        batches, touched = routed(SHAPE, count, sets)
        ours = median_us([partial(run_experts, *batch, exl3) for batch in batches])
        peer = median_us([partial(run_marlin, *batch, nvfp4) for batch in batches])
        yield KernelTiming(
            f"EXL3 experts, {count:,} tokens", ours, "Marlin NVFP4", peer, touched * exl3.words.nbytes / EXPERTS
        )
