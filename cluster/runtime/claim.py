"""Claim specific cards from Ray, whose API takes only a number of GPUs.

Under a cluster-wide lock, we hold every free card in a placement group of its own and learn which card each is.
We then release just the ones we want, and ask for that many. Other jobs ignore the lock, so we check what we got.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rigserve.cluster.host.node import HOST_RESOURCE, Node
from rigserve.cluster.runtime.survey import joined_nodes
from rigserve.common.errors import PlacementError
from rigserve.placement.hardware.assign import assign
from rigserve.placement.launch.settings import bundles
from rigserve.placement.plan import Layout, Plan

GIVE_UP_S = 20
"""A claim waits this long for hosts to join, and for other jobs to finish, before it fails."""

_LOCK_NAME = "rigserve-lock"
_LOCK_S = 300
_REPLICA_PREFIX = "rigserve-replica-"
_SETTLE_S = 1.5  # Ray's scheduler learns of a released card a little late.
_GRANT_S = 10
_ANSWER_S = 60
_RETRY_S = 2


class ClaimedGpu(NamedTuple):
    host: str
    gpu: int


@dataclass(frozen=True)
class Claim:
    """A Claim holds one replica's cards. Its process owns the placement group, so Ray frees them if that dies."""

    plan: Plan
    nodes: dict[str, Node]
    group: PlacementGroup
    granted: tuple[ClaimedGpu, ...]
    """This holds the card that Ray reports for each bundle."""

    @property
    def bundles(self) -> tuple[int, ...]:
        """Return, for each rank, the index of the bundle that holds its card."""
        return tuple(self.granted.index(card) for card in _cards_of(self.plan))

    def release(self) -> None:
        remove_placement_group(self.group)


class _LostRaceError(PlacementError):
    pass


def claim(
    layout: Layout,
    find_nodes: Callable[[], list[Node]] = joined_nodes,
    drain_s: float = 0,
    on_wait: Callable[[str], None] = lambda reason: None,
) -> Claim:
    """Reserve cards for one replica, or raise `PlacementError` with nothing reserved.

    If another replica holds cards, wait up to `drain_s` longer, since it may be the one that we replace.
    """
    give_up = time.monotonic() + GIVE_UP_S
    while True:
        extra_s = 0.0
        try:
            nodes = find_nodes()
            assign(layout, [node.host for node in nodes], {node.host.name: node.usable_gpus for node in nodes})
            extra_s = drain_s if _other_replicas() else 0
            with _lock():
                return _attempt(layout, {node.host.name: node for node in nodes})
        except PlacementError as shortage:
            if time.monotonic() > give_up + extra_s:
                raise
            on_wait(str(shortage))
        time.sleep(_RETRY_S)


def _attempt(layout: Layout, nodes: dict[str, Node]) -> Claim:
    with _holding_free_cards(list(nodes.values())) as held:
        free = {name: [gpu for gpu in node.usable_gpus if (name, gpu) in held] for name, node in nodes.items()}
        plan = Plan(layout=layout, assignment=assign(layout, [node.host for node in nodes.values()], free))
        for card in _cards_of(plan):
            remove_placement_group(held[card])
        places, resources = zip(*((nodes[host], bundle) for host, bundle in bundles(plan)), strict=True)
        group = _request(list(resources), list(places), name=f"{_REPLICA_PREFIX}{uuid.uuid4().hex}")
        with ExitStack() as undo:
            undo.callback(remove_placement_group, group)
            if not group.wait(_GRANT_S):
                raise _LostRaceError("another job took a card while we were claiming it")
            granted = _identify([(group, bundle, node) for bundle, node in enumerate(places)])
            if set(granted) != set(_cards_of(plan)):
                raise _LostRaceError(f"Ray granted {sorted(granted)} in place of {sorted(_cards_of(plan))}")
            undo.pop_all()
        return Claim(plan, {name: nodes[name] for name in plan.assignment.hosts}, group, tuple(granted))


def _cards_of(plan: Plan) -> list[ClaimedGpu]:
    return [ClaimedGpu(placement.host, index) for placement in plan.assignment.placements for index in placement.gpus]


def _request(resources: list[dict[str, float]], places: list[Node], name: str = "") -> PlacementGroup:
    return placement_group(resources, name=name, bundle_label_selector=[{"ray.io/node-id": node.id} for node in places])


def _created(group: PlacementGroup) -> bool:
    return bool(placement_group_table(group)["state"] == "CREATED")


@contextmanager
def _holding_free_cards(nodes: list[Node]) -> Iterator[dict[ClaimedGpu, PlacementGroup]]:
    """Hold each free card in a placement group of its own until the block ends."""
    with ExitStack() as release:
        asked = []
        for node in nodes:
            for _ in range(node.host.gpu_count):
                asked.append((_request([{"GPU": 1}], [node]), node))
                release.callback(remove_placement_group, asked[-1][0])
        # Requests for busy cards stay pending, so we wait only until Ray has stopped granting.
        held: list[tuple[PlacementGroup, int, Node]] = []
        settled = time.monotonic() + _SETTLE_S
        while len(held) < len(asked) and time.monotonic() < settled:
            time.sleep(0.05)
            if len(now := [(group, 0, node) for group, node in asked if _created(group)]) > len(held):
                held, settled = now, time.monotonic() + _SETTLE_S
        # A pending request would take the first card that we release.
        for group in {group for group, _ in asked} - {group for group, _, _ in held}:
            remove_placement_group(group)
        yield dict(zip(_identify(held), (group for group, _, _ in held), strict=True))


@ray.remote(num_cpus=0, num_gpus=1, max_calls=0, max_retries=0)  # By default, each GPU task gets a new process.
def _granted_id() -> str:
    return str(ray.get_gpu_ids()[0])


def _identify(places: list[tuple[PlacementGroup, int, Node]]) -> list[ClaimedGpu]:
    """Ask Ray which card each bundle holds. Bundles are asked in turn, so a host starts one worker, not one a card."""
    cards = []
    for group, bundle, node in places:
        reply = _granted_id.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)).remote()
        try:
            cards.append(ClaimedGpu(node.host.name, node.index_of(ray.get(reply, timeout=_ANSWER_S))))
        except ray.exceptions.RayError as error:
            raise _LostRaceError(f"host {node.host.name} did not say which card it granted: {error}") from None
    return cards


def _other_replicas() -> bool:
    groups = placement_group_table().values()
    return any(group["name"].startswith(_REPLICA_PREFIX) and group["state"] == "CREATED" for group in groups)


def is_claiming() -> bool:
    """Say whether some replica holds the cluster-wide lock."""
    groups = placement_group_table().values()
    return any(group["name"] == _LOCK_NAME and group["state"] != "REMOVED" for group in groups)


@contextmanager
def _lock() -> Iterator[None]:
    """Hold the cluster-wide lock. Ray allows only one placement group of a name, and removes it if its owner dies."""
    deadline = time.monotonic() + _LOCK_S
    while True:
        try:
            lock = placement_group([{HOST_RESOURCE: 0.001}], name=_LOCK_NAME)
            break
        except (ValueError, ray.exceptions.RaySystemError) as error:
            if "already exists" not in str(error):
                raise
            if time.monotonic() > deadline:
                raise PlacementError(f"another replica has been claiming cards for over {_LOCK_S} s") from None
        time.sleep(0.2)
    try:
        yield
    finally:
        remove_placement_group(lock)
