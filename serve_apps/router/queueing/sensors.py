"""Reads the cards of every host through NVML, with one Ray task for each host."""

import asyncio
import logging
import time

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rigserve.cluster.host.node import HOST_LABEL, Node
from rigserve.cluster.host.readings import GpuReading, read_cards

_FRESH_S = 2
_ANSWER_S = 4
_HEAD_S = 1
_log = logging.getLogger("ray.serve")


@ray.remote(num_cpus=0, max_retries=0)
def _read_here() -> list[GpuReading]:
    host = Node.here().host
    return read_cards(host.name, host.uuids)


class Sensors:
    def __init__(self) -> None:
        self._cards: dict[str, list[GpuReading]] = {}
        self._pending: dict[str, asyncio.Future[list[GpuReading]]] = {}
        self._read_at_s = float("-inf")
        self._refreshing: asyncio.Task[bool] | None = None

    async def read(self) -> list[GpuReading]:
        """Return a reading for every card. Readings are reused for `_FRESH_S` seconds.

        If Ray's head fails or does not answer in time, the readings are empty.
        """
        answered = True
        if time.monotonic() - self._read_at_s > _FRESH_S:
            if not self._refreshing or self._refreshing.done():
                self._refreshing = asyncio.create_task(self._refresh())
            done, _ = await asyncio.wait([self._refreshing], timeout=_ANSWER_S + _HEAD_S)
            answered = any(task.result() for task in done)
        return [card if answered else card._replace(readings={}) for cards in self._cards.values() for card in cards]

    async def _refresh(self) -> bool:
        try:
            nodes = await asyncio.to_thread(ray.nodes)
            alive = [node["NodeID"] for node in nodes if node["Alive"] and HOST_LABEL in node["Labels"]]
            self._cards = dict(zip(alive, await asyncio.gather(*map(self._read_node, alive)), strict=True))
        except Exception as error:
            _log.warning("The cards cannot be read: %r", error)
            return False
        self._read_at_s = time.monotonic()
        return True

    async def _read_node(self, node_id: str) -> list[GpuReading]:
        """Read one host's cards, or return them with empty readings if it does not answer.

        A broken driver can hang NVML, so a host is not asked again until it has answered.
        """
        if not (pending := self._pending.pop(node_id, None)) or pending.done():
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            # The first call stores the function on Ray's head, and blocks until the head answers.
            task = await asyncio.to_thread(_read_here.options(scheduling_strategy=there).remote)
            pending = asyncio.wrap_future(task.future())
        self._pending[node_id] = pending
        try:
            return await asyncio.wait_for(asyncio.shield(pending), _ANSWER_S)
        except (TimeoutError, RayError):
            return [card._replace(readings={}) for card in self._cards.get(node_id, [])]
