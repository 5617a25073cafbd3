"""Lists the routes that the search tries: which groups of cards a pipeline uses, and in what order."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, permutations, product

from rigserve.placement.hardware.groups import Group, Route
from rigserve.placement.hardware.topology import distance

EXHAUSTIVE_GROUPS = 5
"""Up to this many groups, every order of every subset is tried."""

Scores = Mapping[Group, float]
"""One way to rank the groups. Lower is better."""


def _ranked(groups: Sequence[Group], scores: Scores) -> list[Group]:
    """Sort the groups by score.

    Among equals, each host's and socket's groups stay together, the largest first, so that a pipeline made of the first
    n groups crosses few hosts and sockets.
    """
    hosts = list(dict.fromkeys(group.host.name for group in groups))
    on_host = Counter(group.host.name for group in groups)
    sockets: dict[tuple[str, int | None], list[tuple[int, str]]] = {}
    for group in groups:
        sockets.setdefault((group.host.name, group.socket), []).append((distance(group.link), group.card.name))

    def key(group: Group) -> tuple[object, ...]:
        name = group.host.name
        socket = sockets[name, group.socket]
        place = (group.socket is None, -len(socket), sorted(socket), group.socket or 0)
        return scores[group], -on_host[name], hosts.index(name), place, distance(group.link), group.card.name

    return sorted(groups, key=key)


def _arranged(chosen: Sequence[Group], first: Group, last: Group) -> Route:
    """Order the chosen groups so that the route visits each host once.

    The route starts on the host and card type of `first`, and ends on those of `last`.
    """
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


def route_through(ranked: Sequence[Group], hosts: Sequence[str]) -> Iterator[Route]:
    """Yield the route that gives each stage the best group left on its host, or nothing if a host has too few."""
    on_host = {name: [group for group in ranked if group.host.name == name] for name in hosts}
    if all(len(on_host[name]) >= count for name, count in Counter(hosts).items()):
        yield tuple(on_host[name].pop(0) for name in hosts)


def routes_to_try(
    groups: Sequence[Group], rankings: Sequence[Scores], lengths: range, hosts: Sequence[str] | None
) -> Iterator[Route]:
    """Yield routes that follow `hosts` if it is given, and otherwise enter each host once. Some may come twice.

    On a small rig these are all such routes. On a large one they are the best n groups of each ranking, for many values
    of n, with different card types at the two ends.
    """
    if len(groups) <= EXHAUSTIVE_GROUPS:
        for length in lengths:
            for route in permutations(groups, length):
                names = [group.host.name for group in route]
                if names == list(hosts) if hosts else len(list(groupby(names))) == len(set(names)):
                    yield route
        return
    for ranked in dict.fromkeys(tuple(_ranked(groups, scores)) for scores in rankings):
        if hosts is not None:
            yield from route_through(ranked, hosts)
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
