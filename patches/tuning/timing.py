"""Time kernels as an engine runs them: replayed from a CUDA graph, on inputs that are not in L2."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

_REPEATS = 15
_FLUSH_BYTES = 256 << 20


class KernelTiming(NamedTuple):
    """The time that our code and its peer take for one piece of work."""

    work: str
    ours_us: float
    peer: str
    peer_us: float | None
    """None on a card that cannot run the peer."""
    nbytes: float
    """What our side must read or write in the card's memory, at least."""

    @property
    def speedup(self) -> float | None:
        return None if self.peer_us is None else self.peer_us / self.ours_us

    def floor_us(self, bandwidth_gb_s: float) -> float:
        return self.nbytes / bandwidth_gb_s / 1e3


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")


def median_us(calls: Sequence[Callable[[], object]]) -> float:
    """The time of one call. Each of `calls` should have inputs of its own."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    times = []
    for _ in range(_REPEATS):
        _larger_than_l2().zero_()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times)


def bandwidth_gb_s() -> float:
    """Bytes read and written in a large copy. A plain one would go to the slower copy engine."""
    source, target = torch.ones(2, 1 << 28, device="cuda")
    return float(2 * source.nbytes / median_us([lambda: torch.neg(source, out=target)]) / 1e3)
