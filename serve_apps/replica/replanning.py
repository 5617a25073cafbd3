"""Plans a new layout for the cards that are left after one has died. It runs only if the config sets `replan`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rigserve.cluster.host.node import Node
from rigserve.cluster.host.this_host import only_cards
from rigserve.cluster.runtime.survey import ask_each
from rigserve.common.errors import UserError
from rigserve.placement.hardware.rig import Network, Rig
from rigserve.placement.launch.passed_args import fixed_by_stored_args
from rigserve.placement.models.config import shape_from_folder
from rigserve.placement.models.shards import shard_faults
from rigserve.placement.plan import Layout
from rigserve.placement.replanner import plan_again
from rigserve.serve_apps.protocol.service import Model


def replan(settings: Model, nodes: Sequence[Node]) -> Layout | None:
    """Plan a layout on the usable GPUs, with each of the old one's settings that fits. Return None if nothing fits.

    A host that lacks shards for its new stages is left out. A model that is not a folder on this host is not replanned.
    """
    folder = Path(settings.model_on(Node.here().host.name)).expanduser()
    usable = {node.host.name: node for node in nodes if node.usable_gpus}
    network = Network(gbit_s=settings.network_gbit_s, rdma=settings.rdma)
    while usable and folder.is_dir():
        rig = Rig(hosts=tuple(only_cards(node.host, node.usable_gpus) for node in usable.values()), network=network)
        if not (layout := _best_layout(settings, rig, folder)):
            break
        stages = {name: [i for i, stage in enumerate(layout.stages) if stage.host == name] for name in usable}
        asked = {name: (usable[name], settings.model_on(name), layout, own) for name, own in stages.items() if own}
        faults = ask_each(shard_faults, asked)
        if not (lacking := [name for name in asked if faults.get(name) != []]):
            return layout
        del usable[lacking[0]]
    return None


def _best_layout(settings: Model, rig: Rig, folder: Path) -> Layout | None:
    """Return the new layout, with each stage pinned to its host."""
    with suppress(UserError):
        fixed = fixed_by_stored_args(settings.vllm_args).model_copy(update={"optimize": settings.optimize})
        if plan := plan_again(settings.layout, rig, shape_from_folder(folder), fixed, settings.chosen):
            placements = zip(plan.layout.stages, plan.assignment.placements, strict=True)
            stages = tuple(stage.model_copy(update={"host": placement.host}) for stage, placement in placements)
            return plan.layout.model_copy(update={"stages": stages})
    return None
