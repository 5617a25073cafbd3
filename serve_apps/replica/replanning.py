"""Plans a new layout for the cards that are left after one has died. It runs only if the config sets `replan`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rigserve.cluster.host.node import Node
from rigserve.cluster.host.this_host import only_cards
from rigserve.cluster.runtime.survey import ask_each
from rigserve.common.errors import UserError
from rigserve.placement import planner
from rigserve.placement.hardware.rig import Network, Rig
from rigserve.placement.models.config import shape_from_folder
from rigserve.placement.models.shards import shard_faults
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import Layout
from rigserve.serve_apps.protocol.service import Model


def replan(settings: Model, nodes: Sequence[Node]) -> Layout | None:
    """Plan a layout on the usable GPUs, with the same context length if that fits. Return None if nothing fits.

    A host that lacks shards for its new stages is left out. A model that is not a folder on this host is not replanned.
    """
    folder = Path(settings.model_on(Node.here().host.name)).expanduser()
    usable = {node.host.name: node for node in nodes if node.usable_gpus}
    network = Network(gbit_s=settings.network_gbit_s, rdma=settings.rdma)
    while usable and folder.is_dir():
        rig = Rig(hosts=tuple(only_cards(node.host, node.usable_gpus) for node in usable.values()), network=network)
        if not (layout := _best_layout(settings.layout, rig, folder)):
            break
        stages = {name: [i for i, stage in enumerate(layout.stages) if stage.host == name] for name in usable}
        asked = {name: (usable[name], settings.model_on(name), layout, own) for name, own in stages.items() if own}
        faults = ask_each(shard_faults, asked)
        if not (lacking := [name for name in asked if faults.get(name) != []]):
            return layout
        del usable[lacking[0]]
    return None


def _best_layout(old: Layout, rig: Rig, folder: Path) -> Layout | None:
    """Return the planner's best layout with each stage pinned to its host, and a context no longer than the old one."""
    shape = shape_from_folder(folder)
    # A config's `vllm_args` may rule out a quantised drafter or context parallelism, so neither is brought in.
    options = PlanOptions(max_seqs=old.max_seqs, draft_weights=old.draft_weights, dcp=1 if old.dcp == 1 else None)
    if old.stages[0].kv_cache == "nvfp4":
        options = options.model_copy(update={"kv_cache": "nvfp4"})
    for context in (old.context, None):
        with suppress(UserError):
            plan = planner.plan(rig, shape, options.model_copy(update={"context": context})).plan
            placements = zip(plan.layout.stages, plan.assignment.placements, strict=True)
            kept = {
                "stages": tuple(stage.model_copy(update={"host": placement.host}) for stage, placement in placements),
                "context": min(plan.layout.context, old.context),
                "host_cache_tokens": old.host_cache_tokens,
            }
            return plan.layout.model_copy(update=kept)
    return None
