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
from ray.util import placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rigserve.cluster.host.node import Node
from rigserve.cluster.runtime.groups import request, request_by_name
from rigserve.cluster.runtime.keeper import end_keeper
from rigserve.cluster.runtime.keeping import Keeping, Lease, NewKeeper, take_over
from rigserve.cluster.runtime.survey import joined_nodes
from rigserve.common.errors import PlacementError
from rigserve.placement.hardware.assign import assign
from rigserve.placement.launch.settings import bundles
from rigserve.placement.plan import Assignment, Layout, Plan

GIVE_UP_S = 20
"""A claim waits this long for hosts to join, and for other jobs to finish, before it fails."""

_LOCK_NAME = "rigserve-lock"
_LOCK_S = 300
_REPLICA_PREFIX = "rigserve-replica-"
_SETTLE_S = 1.5  # Ray's scheduler learns of a released card a little late.
_GRANT_S = 10
_ANSWER_S = 60
_RETRY_S, _POLL_S = 2, 0.2


class ClaimedGpu(NamedTuple):
    host: str
    gpu: int


@dataclass(frozen=True)
class Claim:
    """A Claim holds one replica's cards. Its process owns `group`, in which the ranks run, so they die with it.

    Without a lease, that group holds the cards. With one, it is the lease, and a keeper holds the cards.
    """

    plan: Plan
    nodes: dict[str, Node]
    group: PlacementGroup
    granted: tuple[ClaimedGpu, ...]
    """This holds the card of each bundle."""
    lease: Lease | None = None

    @classmethod
    def leased(cls, plan: Plan, nodes: dict[str, Node], lease: Lease) -> "Claim":
        own = {name: nodes[name] for name in plan.assignment.hosts}
        return cls(plan, own, lease.group, tuple(_cards_of(plan)), lease)

    @property
    def bundles(self) -> tuple[int, ...]:
        """Return, for each rank, the index of the bundle that holds its card."""
        return tuple(self.granted.index(card) for card in _cards_of(self.plan))

    def release(self, keep: bool = False) -> None:
        """End the ranks and free the cards. With `keep`, a keeper goes on holding them if a replica is expected."""
        if self.lease and not keep:
            end_keeper(self.lease.keeper)
        remove_placement_group(self.group)


class _LostRaceError(PlacementError):
    pass


def claim(
    layout: Layout,
    find_nodes: Callable[[], list[Node]] = joined_nodes,
    drain_s: float = 0,
    on_wait: Callable[[str], None] = lambda reason: None,
    keeping: Keeping | None = None,
) -> Claim:
    """Reserve cards for one replica, or raise `PlacementError` with nothing reserved.

    Cards that already hold the weights come first. If another replica holds cards, wait up to `drain_s` longer,
    since it may be the one that we replace.
    """
    give_up = time.monotonic() + GIVE_UP_S
    while True:
        extra_s = 0.0
        try:
            nodes = _usable_nodes(find_nodes, keeping)
            if keeping and (taken := _take_over_when_left(keeping, nodes, give_up)):
                return Claim.leased(Plan(layout=layout, assignment=taken[0]), nodes, taken[1])
            assign(layout, [node.host for node in nodes.values()], {name: nodes[name].usable_gpus for name in nodes})
            extra_s = drain_s if _other_replicas() else 0
            with _lock():
                return _attempt(layout, nodes, keeping)
        except PlacementError as shortage:
            if time.monotonic() > give_up + extra_s:
                raise
            on_wait(str(shortage))
        time.sleep(_RETRY_S)


def _usable_nodes(find_nodes: Callable[[], list[Node]], keeping: Keeping | None) -> dict[str, Node]:
    """Return the nodes by host name. If too few cards are sound, also free the kept ones, which may need a reset."""
    try:
        return {node.host.name: node for node in find_nodes()}
    except PlacementError:
        if keeping:
            take_over(keeping, {})
        raise


def _take_over_when_left(keeping: Keeping, nodes: dict[str, Node], give_up: float) -> tuple[Assignment, Lease] | None:
    """Take over kept cards. Serve starts a replica while the last one is still ending, so wait a little for it."""
    while True:
        is_ending = bool(keeping.weights) and keeping.is_one_stopping()
        if (taken := take_over(keeping, nodes)) or not is_ending or time.monotonic() > give_up:
            return taken
        time.sleep(_POLL_S)


def _attempt(layout: Layout, nodes: dict[str, Node], keeping: Keeping | None) -> Claim:
    with _holding_free_cards(list(nodes.values())) as held, ExitStack() as undo:
        free = {name: [gpu for gpu in node.usable_gpus if (name, gpu) in held] for name, node in nodes.items()}
        plan = Plan(layout=layout, assignment=assign(layout, [node.host for node in nodes.values()], free))
        keeper = NewKeeper(keeping, plan.assignment, nodes, undo) if keeping and keeping.weights else None
        for card in _cards_of(plan):
            remove_placement_group(held[card])
        places, resources = zip(*((nodes[host], bundle) for host, bundle in bundles(plan)), strict=True)
        name = f"{_REPLICA_PREFIX}{uuid.uuid4().hex}"
        group = (keeper.request if keeper else request)(resources, [node.id for node in places], name)
        undo.callback(remove_placement_group, group)
        if not group.wait(_GRANT_S):
            raise _LostRaceError("another job took a card while we were claiming it")
        granted = _identify([(group, bundle, node) for bundle, node in enumerate(places)])
        if set(granted) != set(_cards_of(plan)):
            raise _LostRaceError(f"Ray granted {sorted(granted)} in place of {sorted(_cards_of(plan))}")
        lease = keeper.record(group) if keeper else None
        undo.pop_all()
    if lease:
        return Claim.leased(plan, nodes, lease)
    return Claim(plan, {name: nodes[name] for name in plan.assignment.hosts}, group, tuple(granted))


def _cards_of(plan: Plan) -> list[ClaimedGpu]:
    return [ClaimedGpu(placement.host, index) for placement in plan.assignment.placements for index in placement.gpus]


def _created(group: PlacementGroup) -> bool:
    return bool(placement_group_table(group)["state"] == "CREATED")


@contextmanager
def _holding_free_cards(nodes: list[Node]) -> Iterator[dict[ClaimedGpu, PlacementGroup]]:
    """Hold each free card in a placement group of its own until the block ends."""
    with ExitStack() as release:
        asked = []
        for node in nodes:
            for _ in range(node.host.gpu_count):
                asked.append((request([{"GPU": 1}], [node.id]), node))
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
    """Hold the cluster-wide lock."""
    deadline = time.monotonic() + _LOCK_S
    while not (lock := request_by_name(_LOCK_NAME)):
        if time.monotonic() > deadline:
            raise PlacementError(f"another replica has been claiming cards for over {_LOCK_S} s")
        time.sleep(_POLL_S)
    try:
        yield
    finally:
        remove_placement_group(lock)
