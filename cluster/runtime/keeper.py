"""Define the Ray actor that holds a replica's cards and weights, and that outlives the replica.

A replica uses a keeper's cards under a lease, which is a placement group that has the keeper's name. The replica owns
the lease and its ranks run in it, so Ray ends both when the replica dies. Only the holder of the lease may end the
keeper, and that includes the keeper itself.
"""

import asyncio
import logging
import os
import resource
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util import get_placement_group, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rigserve.cluster.runtime.groups import request, request_by_name
from rigserve.cluster.state import kept
from rigserve.common.descriptors import DescriptorStore
from rigserve.placement.launch.settings import store_name

NAMESPACE = "rigserve"
KEEP_S = 3600
"""A keeper waits this long for a replica that Serve still expects."""
_POLL_S = 1
_log = logging.getLogger(__name__)


def _on(node_id: str, actor: type, **options: object) -> Any:
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.remote(actor).options(num_cpus=0, scheduling_strategy=there, **options)


def start_keeper(name: str, node_ids: Sequence[str], is_expected: Callable[[], bool]) -> Any:
    """Start a keeper on the first of a replica's nodes. The caller must hold the lease."""
    return _on(node_ids[0], Keeper, name=name, namespace=NAMESPACE, lifetime="detached").remote(
        name, node_ids, is_expected
    )


def end_keeper(name: str) -> None:
    """Free the keeper's cards and weights. The caller must hold the lease."""
    kept.forget(name)
    with suppress(ValueError):
        ray.kill(ray.get_actor(name, NAMESPACE))


def is_leased(name: str) -> bool:
    with suppress(ValueError):
        return bool(get_placement_group(name))
    return False


class WeightStore:
    """Holds the descriptors of one host's weights."""

    def __init__(self, name: str) -> None:
        _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
        self._store = DescriptorStore(name)


class Keeper:
    """Owns the cards' placement group and the other hosts' stores, so Ray frees all of them when it ends."""

    def __init__(self, name: str, node_ids: Sequence[str], is_expected: Callable[[], bool]) -> None:
        self._name, self._is_expected = name, is_expected
        self._own_store = WeightStore(store_name(name, 0))
        self._other_stores = [
            _on(node_id, WeightStore, max_restarts=-1).remote(store_name(name, host))
            for host, node_id in enumerate(node_ids[1:], 1)
        ]
        self._watching = asyncio.get_event_loop().create_task(self._end_when_unwanted())

    async def reserve(self, bundles: Sequence[dict[str, float]], node_ids: Sequence[str], name: str) -> PlacementGroup:
        return await asyncio.to_thread(request, bundles, node_ids, name)

    async def live(self) -> None:
        """Never return. The call fails when this process ends, which is how its replica learns of that."""
        await asyncio.Event().wait()

    async def _end_when_unwanted(self) -> None:
        leased_s = time.monotonic()
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                if await asyncio.to_thread(is_leased, self._name):
                    leased_s = time.monotonic()
                else:
                    await asyncio.to_thread(self._end_unless_wanted, time.monotonic() - leased_s)
            except Exception as error:
                _log.warning("The cards stay reserved, because Ray or Serve did not answer: %s", error)

    def _end_unless_wanted(self, waited_s: float) -> None:
        """End this process. If its host was cut off, Ray counts it as dead already, and would never free its lease."""
        if kept.has_record(self._name):  # Without a record, no replica can come for the lease.
            if (waited_s < KEEP_S and self._is_expected()) or not (lease := request_by_name(self._name)):
                return
            kept.forget(self._name)
            remove_placement_group(lease)
        os._exit(0)
