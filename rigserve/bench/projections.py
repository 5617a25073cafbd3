"""Time a layer's INT8 projections, as tuning has chosen to run them, against Marlin alone."""

from collections.abc import Iterator

from rigserve.patches.kernels.projection import tuned_variant
from rigserve.patches.tuning.projection_search import ProjectionSearch
from rigserve.patches.tuning.results import TIMED_AT
from rigserve.patches.tuning.timing import KernelTiming

SHAPES = ((6144, 2624), (2048, 8192), (8192, 6144), (6144, 2048), (1024, 6144))
"""These are the inputs and outputs of the attention and the shared expert on one TP2 rank of GLM-5."""


def measure() -> Iterator[KernelTiming]:
    searches = {shape: ProjectionSearch("", *shape) for shape in SHAPES}
    nbytes = sum(inputs * outputs for inputs, outputs in SHAPES)
    for size, count in TIMED_AT.items():
        ours = sum(search.time(size, tuned_variant(count, *shape)) for shape, search in searches.items())
        peer = sum(search.time(size, None) for search in searches.values())
        yield KernelTiming(f"INT8 projections of a layer, {count} tokens", ours, "Marlin", peer, nbytes)
