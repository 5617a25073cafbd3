"""Finds the groups that one replica may plan on, so that the rig still holds the others.

A layout names only card types and links, and a replica may claim any group that suits a stage. So a share has one
group for every `replicas` that are suitable, and gives it the least memory and the worst link of any of them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from rigserve.placement.hardware.groups import Group
from rigserve.placement.hardware.topology import distance
from rigserve.placement.options import PlanOptions


def _share_of(alike: Sequence[Group], replicas: int) -> list[Group]:
    """Return one replica's part of groups that can stand in for each other, on as few hosts as possible."""
    link = max((group.link for group in alike), key=distance)
    tightest = min(alike, key=lambda group: group.card.memory_mib * group.host.memory_utilization)
    weakest = min(alike, key=lambda group: (group.peer_access, bool(group.host.p2p)))
    p2p = weakest.host.p2p if weakest.peer_access or weakest.link == link else False
    worst = {"memory_utilization": tightest.host.memory_utilization, "p2p": p2p}
    on_host = Counter(group.host.name for group in alike)
    taken = sorted(alike, key=lambda group: -on_host[group.host.name])[: len(alike) // replicas]
    return [replace(group, host=group.host.model_copy(update=worst), card=tightest.card, link=link) for group in taken]


def shares(groups: Sequence[Group], options: PlanOptions) -> list[list[Group]]:
    """Return a share for each demand that a layout could make of links and peer access, strictest first."""
    if options.replicas == 1:
        return [list(groups)]
    links = sorted({group.link for group in groups}, key=distance)
    suitable = dict.fromkeys(
        tuple(group for group in groups if distance(group.link) <= distance(link) and group.peer_access >= peer_access)
        for link, peer_access in product(links, (True, False))
    )
    found = []
    for each in suitable:
        kinds: dict[tuple[str, str | None], list[Group]] = {}
        for group in each:
            kinds.setdefault((group.card.name, group.host.name if options.hosts else None), []).append(group)
        found.append([group for alike in kinds.values() for group in _share_of(alike, options.replicas)])
    return [share for share in found if share]
