"""Every host's cards, as NVML reads them now."""

import asyncio
import time

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rigserve.cluster.host.node import HOST_LABEL, Node
from rigserve.cluster.host.readings import GpuReading, read_cards

_FRESH_S = 2
_ANSWER_S = 4


@ray.remote(num_cpus=0, max_retries=0)
def _read_here() -> list[GpuReading]:
    host = Node.here().host
    return read_cards(host.name, host.uuids)


class Sensors:
    def __init__(self) -> None:
        self._cards: dict[str, list[GpuReading]] = {}
        self._asked: dict[str, asyncio.Future[list[GpuReading]]] = {}
        self._read_at_s, self._lock = float("-inf"), asyncio.Lock()

    async def read(self) -> list[GpuReading]:
        async with self._lock:
            if time.monotonic() - self._read_at_s > _FRESH_S:
                nodes = await asyncio.to_thread(ray.nodes)
                alive = [node["NodeID"] for node in nodes if node["Alive"] and HOST_LABEL in node["Labels"]]
                self._cards = dict(zip(alive, await asyncio.gather(*map(self._read_node, alive)), strict=True))
                self._read_at_s = time.monotonic()
        return [card for cards in self._cards.values() for card in cards]

    async def _read_node(self, node_id: str) -> list[GpuReading]:
        """A broken driver can hang NVML, so a host is not asked again until it has answered."""
        if not (asked := self._asked.pop(node_id, None)) or asked.done():
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            asked = asyncio.wrap_future(_read_here.options(scheduling_strategy=there).remote().future())
        self._asked[node_id] = asked
        try:
            return await asyncio.wait_for(asyncio.shield(asked), _ANSWER_S)
        except (TimeoutError, RayError):
            return [card._replace(readings={}) for card in self._cards.get(node_id, [])]
