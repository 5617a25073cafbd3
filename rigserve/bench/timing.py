"""Time kernels as an engine runs them: replayed from a CUDA graph, on inputs that are not in L2."""

import statistics
from collections.abc import Callable, Sequence

import torch

_REPEATS = 15
_FLUSH_BYTES = 256 << 20


def median_us(calls: Sequence[Callable[[], object]]) -> float:
    """The time of one call. Each of `calls` should have inputs of its own."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    times = []
    for _ in range(_REPEATS):
        flush.zero_()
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
