"""Divides a host's cards into tensor-parallel groups."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, pairwise

from rigserve.placement.hardware.cards import GpuSpec
from rigserve.placement.hardware.rig import Host
from rigserve.placement.hardware.topology import Topology, distance, has_peer_access, is_nvlink
from rigserve.placement.plan import StagePlacement

EXACT_MESH_GPUS = 12
"""Up to this many cards, an NVLink mesh is partitioned by trying every way."""

Cards = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Group:
    """The cards of one host that run one stage together."""

    host: Host
    gpus: Cards
    card: GpuSpec
    """The spec of the group's card with the least memory."""
    link: str
    socket: int | None
    """Which of the host's sockets holds it, or None if it spans several."""
    crowd: int
    """The largest number of its cards that share one PCIe switch."""

    @property
    def peer_access(self) -> bool:
        return has_peer_access(self.host.p2p, self.link)

    @property
    def placement(self) -> StagePlacement:
        uuids = tuple(self.host.uuids[gpu] for gpu in self.gpus) if self.host.uuids else ()
        return StagePlacement(host=self.host.name, gpus=self.gpus, uuids=uuids, link=self.link)


Route = tuple[Group, ...]
"""The groups of a pipeline's stages, in order."""


def group_of(host: Host, gpus: Sequence[int]) -> Group:
    topology, cards = host.topology, host.cards
    link = topology.worst(gpus)
    socket = next((index for index, held in enumerate(topology.islands("NODE")) if set(gpus) <= set(held)), None)
    # NVLink hides the PCIe path, so without peer access the cards that it joins are taken to share a switch.
    crowd = 1 if is_nvlink(link) and has_peer_access(host.p2p, link) else max(map(len, topology.islands("PXB", gpus)))
    card = min((cards[gpu] for gpu in gpus), key=lambda card: card.memory_mib)
    return Group(host, tuple(gpus), card, link, socket, crowd)


def _is_tree(topology: Topology, gpus: Sequence[int]) -> bool:
    """Return whether the links nest as PCIe's do. In an NVLink mesh, two neighbours of a card may be far apart."""
    return all(
        distance(topology.worst(island)) <= distance(link)
        for link in topology.levels()
        for island in topology.islands(link, gpus)
    )


def _bottom_up(topology: Topology, gpus: Sequence[int], tp: int) -> list[Cards]:
    """Form groups greedily, on the closest links first.

    On a tree this gives, for every kind of link at once, the most groups whose links are no worse than it.
    """

    def wiring(gpu: int) -> list[int]:
        return sorted(distance(topology.link(gpu, other)) for other in gpus)

    # Ordered by wiring before number, so that renumbering the cards gives groups of the same shapes.
    left = sorted(gpus, key=lambda gpu: (wiring(gpu), gpu))
    groups = []
    for link in topology.levels():
        for seed in list(left):
            if seed not in left:
                continue
            group = [seed]
            while len(group) < tp:
                gaps = {
                    gpu: sorted((distance(topology.link(gpu, member)) for member in group), reverse=True)
                    for gpu in left
                    if gpu not in group
                }
                nearest = min(gaps, key=gaps.__getitem__, default=None)
                if nearest is None or gaps[nearest][0] > distance(link):
                    break
                group.append(nearest)
            if len(group) == tp:
                groups.append(tuple(sorted(group)))
                left = [gpu for gpu in left if gpu not in group]
    return groups


def _exact(topology: Topology, gpus: Cards, tp: int) -> list[Cards]:
    """Try every partition, and return the one whose worst group is best, then its second worst, and so on."""

    @cache
    def best(left: Cards) -> tuple[list[int], list[Cards]]:
        if len(left) < tp:
            return [], []
        choices = []
        for others in combinations(left[1:], tp - 1):
            group = (left[0], *others)
            gaps, groups = best(tuple(gpu for gpu in left if gpu not in group))
            choices.append((sorted([distance(topology.worst(group)), *gaps], reverse=True), [group, *groups]))
        if len(left) % tp:
            choices.append(best(left[1:]))
        return min(choices)

    return best(gpus)[1]


def _partition(topology: Topology, gpus: Cards, tp: int, worst: str) -> list[Cards]:
    if tp == 1:
        return [(gpu,) for gpu in gpus]
    choices = [_bottom_up(topology, gpus, tp)]
    if len(gpus) <= EXACT_MESH_GPUS and not _is_tree(topology, gpus):
        choices.insert(0, _exact(topology, gpus, tp))
    usable = [[cards for cards in choice if distance(topology.worst(cards)) <= distance(worst)] for choice in choices]
    return max(usable, key=len)


def groups_of(host: Host, tp: int, free: Collection[int] | None = None, worst: str = "SYS") -> list[Group]:
    """Divide the host's free cards into groups of `tp` cards of one type, on the closest links.

    No group has a link worse than `worst`. Groups that are neighbours in the list are close in the host.
    """
    types = host.gpu_types
    groups = []
    for name in sorted(set(types)):
        gpus = tuple(gpu for gpu, kind in enumerate(types) if kind == name and (free is None or gpu in free))
        groups += [group_of(host, cards) for cards in _partition(host.topology, gpus, tp, worst)]
    levels = [host.topology.islands(link) for link in reversed(host.topology.levels())]

    def position(group: Group) -> list[int]:
        return [next(island[0] for island in islands if group.gpus[0] in island) for islands in levels]

    return sorted(groups, key=lambda group: (position(group), group.gpus))


def crossings(route: Sequence[Group]) -> tuple[int, int]:
    """Return how many hops of a route cross hosts, and how many of the others cross sockets."""
    hops = [hop_between(a, b) for a, b in pairwise(route)]
    return hops.count("network"), hops.count("socket")


def hop_between(a: Group, b: Group) -> str:
    """Return what a pipeline hop crosses: `network`, `socket` or nothing (`local`)."""
    if a.host.name != b.host.name:
        return "network"
    return "local" if a.socket is not None and a.socket == b.socket else "socket"
