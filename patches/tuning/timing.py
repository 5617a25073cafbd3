"""Time kernels as an engine runs them: replayed from a CUDA graph, on inputs that are not in L2."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

_REPEATS = 15
_FLUSH_BYTES = 256 << 20


class KernelTiming(NamedTuple):
    """This records the time that our code and its peer, the kernel that we compare it with, take for the same work."""

    work: str
    ours_us: float
    peer: str
    peer_us: float | None
    """This is None on a card that cannot run the peer."""
    nbytes: float
    """Our code must read or write at least this many bytes of the card's memory."""

    @property
    def speedup(self) -> float | None:
        return None if self.peer_us is None else self.peer_us / self.ours_us

    def floor_us(self, bandwidth_gb_s: float) -> float:
        """Return the time that moving `nbytes` would take, which is a lower bound on ours."""
        return self.nbytes / bandwidth_gb_s / 1e3


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")


def median_us(calls: Sequence[Callable[[], object]]) -> float:
    """Return the median time per call, in microseconds. Each of `calls` should have inputs of its own."""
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
    """Measure the card's memory bandwidth, counting the bytes read and written in a large copy.

    The copy negates its values, because a plain one would go to the slower copy engine.
    """
    source, target = torch.ones(2, 1 << 28, device="cuda")
    return float(2 * source.nbytes / median_us([lambda: torch.neg(source, out=target)]) / 1e3)
