"""Put a new claim's cards under a keeper, and take over the cards that a keeper already holds."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, NamedTuple

import ray
from ray.util import remove_placement_group
from ray.util.placement_group import PlacementGroup

from rigserve.cluster.host.node import Node
from rigserve.cluster.runtime.groups import request_by_name
from rigserve.cluster.runtime.keeper import NAMESPACE, end_keeper, start_keeper
from rigserve.cluster.state.kept import KeptRecord, read_kept
from rigserve.common.errors import PlacementError
from rigserve.placement.plan import Assignment

_ANSWER_S = 60
_GRANT_S = 10


class Keeping(NamedTuple):
    """Says whose weights are to be kept."""

    deployment: str
    weights: str | None
    """This is a hash of the settings that decide the weights. If it is None, nothing is kept."""
    is_expected: Callable[[], bool]
    """A keeper without a replica calls this, and frees the cards once it returns false."""
    is_one_stopping: Callable[[], bool] = lambda: False
    """This says whether another replica of the deployment is about to leave its cards."""


class Lease(NamedTuple):
    keeper: str
    group: PlacementGroup
    """It has a bundle for each rank, in their order."""
    keeper_ended: Future[None]


def _rank_nodes(assignment: Assignment, node_ids: Mapping[str, str]) -> list[str]:
    return [node_ids[placement.host] for placement in assignment.placements for _ in placement.gpus]


def _ask(reply: Any) -> Any:
    try:
        return ray.get(reply, timeout=_ANSWER_S)
    except ray.exceptions.RayError as error:
        raise PlacementError(f"the process that keeps the weights did not answer: {error}") from None


class NewKeeper:
    """Starts a keeper for the cards of `assignment`. Until `record` is called, `undo` ends it."""

    def __init__(self, keeping: Keeping, assignment: Assignment, nodes: Mapping[str, Node], undo: ExitStack) -> None:
        self._name, self._keeping, self._assignment = f"rigserve-keeper-{uuid.uuid4().hex}", keeping, assignment
        self._node_ids = {host: nodes[host].id for host in assignment.hosts}
        self._lease = request_by_name(self._name, _rank_nodes(assignment, self._node_ids))
        undo.callback(remove_placement_group, self._lease)
        self._actor = start_keeper(self._name, [*self._node_ids.values()], keeping.is_expected)
        undo.callback(end_keeper, self._name)
        _ask(self._actor.__ray_ready__.remote())

    def request(self, bundles: Sequence[dict[str, float]], node_ids: Sequence[str], name: str) -> PlacementGroup:
        """Request a placement group that the keeper owns."""
        return _ask(self._actor.reserve.remote(bundles, node_ids, name))

    def record(self, cards: PlacementGroup) -> Lease:
        assert self._lease and self._keeping.weights
        if not self._lease.wait(_GRANT_S):
            raise PlacementError("a host left while we were claiming its cards")
        KeptRecord(
            keeper=self._name,
            deployment=self._keeping.deployment,
            weights=self._keeping.weights,
            group=cards.id.hex(),
            assignment=self._assignment,
            node_ids=self._node_ids,
        ).save()
        return Lease(self._name, self._lease, self._actor.live.remote().future())


def _is_usable(record: KeptRecord, nodes: Mapping[str, Node]) -> bool:
    return all(
        (node := nodes.get(placement.host))
        and node.id == record.node_ids[placement.host]
        and set(placement.gpus) <= set(node.usable_gpus)
        for placement in record.assignment.placements
    )


def take_over(keeping: Keeping, nodes: Mapping[str, Node]) -> tuple[Assignment, Lease] | None:
    """Lease cards on which this deployment has kept these weights, if no replica uses them.

    Its other idle cards are freed if they hold other weights, or if one of them is not among the usable cards of
    `nodes`, as after a fatal Xid.
    """
    for record in read_kept():
        if record.deployment != keeping.deployment:
            continue
        fits = record.weights == keeping.weights and _is_usable(record, nodes)
        group = request_by_name(record.keeper, _rank_nodes(record.assignment, record.node_ids) if fits else ())
        if group is None:
            continue
        with ExitStack() as undo:
            undo.callback(remove_placement_group, group)
            undo.callback(end_keeper, record.keeper)
            if fits and group.wait(_GRANT_S) and (ended := _watch(record.keeper)):
                undo.pop_all()
                return record.assignment, Lease(record.keeper, group, ended)
    return None


def _watch(keeper: str) -> Future[None] | None:
    """Return a future that is done once the keeper has ended, or None if the keeper does not answer."""
    try:
        actor = ray.get_actor(keeper, NAMESPACE)
        _ask(actor.__ray_ready__.remote())
    except (ValueError, PlacementError):
        return None
    return actor.live.remote().future()
