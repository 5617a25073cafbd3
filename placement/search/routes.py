"""The routes worth costing: which groups a pipeline uses, and in what order."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, permutations, product

from rigserve.placement.hardware.groups import Group
from rigserve.placement.hardware.topology import distance

EXHAUSTIVE_GROUPS = 5
"""Up to this many groups, every order of every subset is tried."""

Route = tuple[Group, ...]
Merit = Callable[[Group], float]
"""Lower is better."""


def _ranked(groups: Sequence[Group], merit: Merit) -> list[Group]:
    """Among equals, whole hosts and sockets come first, the largest ahead, so that any prefix crosses few of them."""
    hosts = list(dict.fromkeys(group.host.name for group in groups))
    on_host = Counter(group.host.name for group in groups)
    sockets: dict[tuple[str, int | None], list[tuple[int, str]]] = {}
    for group in groups:
        sockets.setdefault((group.host.name, group.socket), []).append((distance(group.link), group.card.name))

    def key(group: Group) -> tuple[object, ...]:
        name = group.host.name
        socket = sockets[name, group.socket]
        place = (group.socket is None, -len(socket), sorted(socket), group.socket or 0)
        return merit(group), -on_host[name], hosts.index(name), place, distance(group.link), group.card.name

    return sorted(groups, key=key)


def _arranged(chosen: Sequence[Group], first: Group, last: Group) -> Route:
    """Visits each host once. It starts with cards like `first` on that one's host, and ends likewise with `last`."""
    seen: dict[object, int] = {}

    def key(group: Group) -> tuple[int, ...]:
        name = group.host.name
        starts, ends = name == first.host.name, name == last.host.name
        card = group.card.name
        return (
            ends - starts,
            seen.setdefault(name, len(seen)),
            (ends and card == last.card.name) - (starts and card == first.card.name),
            seen.setdefault((name, group.socket), len(seen)),
        )

    return tuple(sorted(chosen, key=key))


def following(ranked: Sequence[Group], hosts: Sequence[str]) -> Iterator[Route]:
    offers = {name: [group for group in ranked if group.host.name == name] for name in hosts}
    if all(len(offers[name]) >= count for name, count in Counter(hosts).items()):
        yield tuple(offers[name].pop(0) for name in hosts)


def routes(
    groups: Sequence[Group], merits: Sequence[Merit], lengths: range, hosts: Sequence[str] | None
) -> Iterator[Route]:
    """Routes that follow `hosts`, or else enter each host once. Some may come twice.

    On a large rig they are the best n groups by each merit, with each card type at each end.
    """
    if len(groups) <= EXHAUSTIVE_GROUPS:
        for length in lengths:
            for route in permutations(groups, length):
                names = [group.host.name for group in route]
                if names == list(hosts) if hosts else len(list(groupby(names))) == len(set(names)):
                    yield route
        return
    for ranked in dict.fromkeys(tuple(_ranked(groups, merit)) for merit in merits):
        if hosts is not None:
            yield from following(ranked, hosts)
            continue
        possible = range(lengths.start, min(lengths.stop, len(groups) + 1))
        for length in (n for n in possible if n <= 24 or n % 4 == 0 or n == possible[-1]):
            chosen = ranked[:length]
            firsts = {group.card.name: group for group in reversed(chosen)}
            lasts = {group.card.name: group for group in chosen}
            # The order of the ends matters less the longer the pipeline, and each choice costs more to try.
            types = list(lasts)[: 3 if length <= 10 else 2 if length <= 16 else 1]
            for first, last in product(types, repeat=2):
                yield _arranged(chosen, firsts[first], lasts[last])
