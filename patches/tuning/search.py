"""Time each variant of a kernel on this card, at a workload's shapes, and keep those that win clearly."""

from collections.abc import Iterator
from pathlib import Path

import torch

from rigserve.patches.kernels.compiling import compiling_in_parallel
from rigserve.patches.tuning import inputs
from rigserve.patches.tuning.attention_search import AttentionSearch, IndexSearch
from rigserve.patches.tuning.expert_search import ExpertSearch, PrefillExpertSearch
from rigserve.patches.tuning.projection_search import ProjectionSearch
from rigserve.patches.tuning.results import Search
from rigserve.patches.tuning.timing import KernelTiming
from rigserve.placement.tuning import tuning_file
from rigserve.placement.tuning.workload import KernelShapes


def _searches(shapes: KernelShapes) -> Iterator[Search]:
    """Yield the searches, those whose kernels compile longest first."""
    if shapes.experts:
        layer = inputs.expert_layer(shapes.experts)
        yield PrefillExpertSearch(shapes.experts, layer)
        down = (shapes.experts.width, shapes.experts.hidden)
        yield ExpertSearch(shapes.experts, layer, with_shared=shapes.projections.get("shared down") == down)
    if shapes.attention:
        yield AttentionSearch(shapes.attention)
    if shapes.attention and shapes.attention.index_heads:
        yield IndexSearch(shapes.attention.index_heads)
    yield from (ProjectionSearch(name, *shape) for name, shape in shapes.projections.items())


def tune(shapes: KernelShapes, release: str) -> tuple[list[KernelTiming], Path]:
    """Tune the current card, and merge the winners into its tuning file. Return the timings and that file's path."""
    card = torch.cuda.get_device_name()
    tuning_file.load(card)  # A damaged file should be reported before the work, not after it.
    changes: dict[str, dict[str, object]] = {"workloads": {shapes.key: release}}
    rows = []
    torch.manual_seed(0)
    with torch.device("cuda"):
        searches = list(_searches(shapes))
        with compiling_in_parallel():
            for search in searches:
                search.launch_variants()
        for search in searches:
            for section, key, winner, row in search.results():
                changes.setdefault(section, {})[key] = winner
                rows.append(row)
    return rows, tuning_file.update(card, changes)
