"""Assigns the stages of a Layout to cards that are free."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from rigserve.common.errors import PlacementError
from rigserve.placement.hardware.groups import Group, Route, crossings, groups_of, hop_between
from rigserve.placement.hardware.rig import Host
from rigserve.placement.hardware.topology import distance
from rigserve.placement.plan import Assignment, Layout, Stage

BEAM = 48
"""The beam search keeps this many partial routes after each stage."""


def _suits(group: Group, stage: Stage) -> bool:
    return (
        group.card.name == stage.gpu
        and stage.host in (None, group.host.name)
        and distance(group.link) <= distance(stage.link)
        and (stage.all_reduce != "custom" or len(group.gpus) == 1 or group.peer_access)
    )


def _unmatched(choices: Sequence[Sequence[Group]], taken: Collection[Group] = ()) -> int | None:
    """Match stages to groups that are not taken, and return the first stage that gets none, or None if all get one."""
    holder: dict[Group, int] = {}

    def match(stage: int, tried: set[Group]) -> bool:
        for group in sorted(choices[stage], key=holder.__contains__):
            if group not in tried:
                tried.add(group)
                if group not in holder or match(holder[group], tried):
                    holder[group] = stage
                    return True
        return False

    return next((stage for stage in range(len(choices)) if not match(stage, set(taken))), None)


def _free_groups(layout: Layout, hosts: Sequence[Host], free: Mapping[str, Collection[int]] | None) -> list[Group]:
    """Group all the free cards of each host, so that what one replica leaves is still well grouped for the next."""
    worst = max((stage.link for stage in layout.stages), key=distance)
    return [
        group
        for host in sorted(hosts, key=lambda host: host.name)
        for group in groups_of(host, layout.tp, None if free is None else free.get(host.name, ()), worst)
    ]


def _choices(stages: Sequence[Stage], groups: Sequence[Group]) -> list[list[Group]]:
    return [[group for group in groups if _suits(group, stage)] for stage in stages]


def _shortage(layout: Layout, index: int, suitable: int, cards: Counter[str]) -> PlacementError:
    stage = layout.stages[index]
    what = f"a free {stage.gpu} card"
    if layout.tp > 1:
        what = f"{layout.tp} free {stage.gpu} cards on one host, linked by {stage.link} or closer"
        what += ", with P2P or NVLink and no `p2p: false` for the custom all-reduce" * (stage.all_reduce == "custom")
    what += f", on host {stage.host}" if stage.host else ""
    alike = sum(other.gpu == stage.gpu for other in layout.stages)
    have = ", ".join(f"{count} {name}" for name, count in sorted(cards.items())) or "none"
    return PlacementError(
        f"stage {index} needs {what}. The layout has {alike} {stage.gpu} stage(s), "
        f"and {suitable} group(s) suit this one. Free cards: {have}"
    )


def _best_route(layout: Layout, choices: list[list[Group]]) -> Route:
    """Choose one of `choices` for each stage by beam search, keeping only partial routes that can be completed."""
    groups = list(dict.fromkeys(chain.from_iterable(choices)))
    on_host = Counter(group.host.name for group in groups)
    on_socket = Counter((group.host.name, group.socket) for group in groups)
    order = {group: index for index, group in enumerate(groups)}
    demand = Counter(chain.from_iterable(choices))

    def sort_key(route: Route) -> tuple[int, ...]:
        hosts, sockets = crossings(route)
        last, to_come = route[-1], len(choices) - len(route)
        used_hosts = Counter(group.host.name for group in route)
        on_this_socket = sum(hop_between(group, last) == "local" for group in route)
        return (
            hosts,
            len(used_hosts),
            # A partial route is better the more of the remaining stages its host, and then its socket, can take.
            -min(to_come, on_host[last.host.name] - used_hosts[last.host.name]),
            sockets,
            -min(to_come, on_socket[last.host.name, last.socket] - on_this_socket),
            # Groups that stricter stages could use, and hosts with many groups, are left for the next replica.
            sum(demand[group] for group in route),
            sum(on_host[name] for name in used_hosts),
            sum(distance(group.link) for group in route),
            *(order[group] for group in route),
        )

    routes: list[Route] = [()]
    for index, suitable in enumerate(choices):
        longer = []
        for route in routes:
            alike: dict[object, Group] = {}
            for group in suitable:
                if group not in route:
                    alike.setdefault((group.host.name, group.socket, group.link), group)
            longer += [(*route, group) for group in alike.values()]
        kept: dict[object, Route] = {}
        for route in sorted(longer, key=sort_key):
            state = (frozenset(route), route[-1].host.name, route[-1].socket)
            if state not in kept and _unmatched(choices[index + 1 :], route) is None:
                kept[state] = route
                if len(kept) == BEAM:
                    break
        routes = list(kept.values())
    return routes[0]


def assign(layout: Layout, hosts: Sequence[Host], free: Mapping[str, Collection[int]] | None = None) -> Assignment:
    """Pick a group for each stage, crossing hosts and then sockets as rarely as possible, or raise PlacementError.

    `free` gives the usable card indices by host name; a host that it leaves out has none. None means every card. The
    result does not depend on the order of `hosts`.
    """
    choices = _choices(layout.stages, _free_groups(layout, hosts, free))
    if (stage := _unmatched(choices)) is not None:
        cards = Counter(
            name
            for host in hosts
            for gpu, name in enumerate(host.gpu_types)
            if free is None or gpu in free.get(host.name, ())
        )
        raise _shortage(layout, stage, len(choices[stage]), cards)
    return Assignment(placements=tuple(group.placement for group in _best_route(layout, choices)))


def replicas_that_fit(
    layout: Layout, hosts: Sequence[Host], usable: Mapping[str, Collection[int]] | None = None
) -> int:
    """Return how many times in a row `assign` succeeds on idle hosts."""
    free = {host.name: set(usable[host.name] if usable else range(host.gpu_count)) for host in hosts}
    count = 0
    while True:
        try:
            assignment = assign(layout, hosts, free)
        except PlacementError:
            return count
        count += 1
        for placement in assignment.placements:
            free[placement.host] -= set(placement.gpus)


def assign_replicas(layout: Layout, hosts: Sequence[Host], replicas: int) -> list[Assignment]:
    """Place the replicas one after another, as they would place themselves on an idle rig."""
    free, assignments = {host.name: set(range(host.gpu_count)) for host in hosts}, []
    for _ in range(replicas):
        assignments.append(assign(layout, hosts, free))
        for placement in assignments[-1].placements:
            free[placement.host] -= set(placement.gpus)
    return assignments
