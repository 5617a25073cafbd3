"""Find the cards that a new replica could get, without claiming any."""

import math
from collections.abc import Sequence

from ray._private import state

from rigserve.cluster.host.node import Node
from rigserve.cluster.runtime.claim import is_claiming
from rigserve.cluster.state.replicas import ReplicaRecord


def free_cards(nodes: Sequence[Node], holders: Sequence[ReplicaRecord]) -> dict[str, list[int]] | None:
    """Return each host's usable cards that nobody holds, or None while a claim makes every card look busy.

    Ray says only how many cards other jobs hold. It grants the lowest first, so those are taken to be the ones.
    """
    available = state.available_resources_per_node()
    if is_claiming():
        return None
    stages, free = [stage for record in holders for stage in record.stages], {}
    for node in nodes:
        held = {gpu for stage in stages if stage["host"] == node.host.name for gpu in stage["gpus"]}
        rest = [gpu for gpu in range(node.host.gpu_count) if gpu not in held]
        taken = max(len(rest) - math.floor(available.get(node.id, {}).get("GPU", 0)), 0)
        free[node.host.name] = [gpu for gpu in rest[taken:] if gpu in node.usable_gpus]
    return free
