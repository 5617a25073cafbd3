"""Every host's cards, as NVML reads them now."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import pynvml
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.node import HOST_LABEL, Node

_FRESH_S = 2
_ANSWER_S = 4

_READERS: dict[str, Callable[[object], float]] = {
    "temperature_celsius": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "power_watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "power_limit_watts": lambda gpu: pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu) / 1000,
    "utilization_ratio": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "memory_used_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "memory_total_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
}
READINGS = tuple(_READERS)


class Card(NamedTuple):
    host: str
    gpu: int
    readings: dict[str, float]
    """Those that the card gives. One that has fallen off the bus gives none."""


def read_cards(host: str, uuids: Sequence[str]) -> list[Card]:
    cards = [Card(host, index, {}) for index in range(len(uuids))]
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for card, uuid in zip(cards, uuids, strict=True):
            for name, reader in _READERS.items():
                with suppress(pynvml.NVMLError):
                    card.readings[name] = reader(pynvml.nvmlDeviceGetHandleByUUID(uuid))
        pynvml.nvmlShutdown()
    return cards


@ray.remote(num_cpus=0, max_retries=0)
def _read_here() -> list[Card]:
    host = Node.here().host
    return read_cards(host.name, host.uuids)


class Sensors:
    def __init__(self) -> None:
        self._cards: dict[str, list[Card]] = {}
        self._asked: dict[str, asyncio.Future[list[Card]]] = {}
        self._read_at_s, self._lock = float("-inf"), asyncio.Lock()

    async def read(self) -> list[Card]:
        async with self._lock:
            if time.monotonic() - self._read_at_s > _FRESH_S:
                nodes = await asyncio.to_thread(ray.nodes)
                alive = [node["NodeID"] for node in nodes if node["Alive"] and HOST_LABEL in node["Labels"]]
                self._cards = dict(zip(alive, await asyncio.gather(*map(self._read_node, alive)), strict=True))
                self._read_at_s = time.monotonic()
        return [card for cards in self._cards.values() for card in cards]

    async def _read_node(self, node_id: str) -> list[Card]:
        """A broken driver can hang NVML, so a host is not asked again until it has answered."""
        if not (asked := self._asked.pop(node_id, None)) or asked.done():
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            asked = asyncio.wrap_future(_read_here.options(scheduling_strategy=there).remote().future())
        self._asked[node_id] = asked
        try:
            return await asyncio.wait_for(asyncio.shield(asked), _ANSWER_S)
        except (TimeoutError, RayError):
            return [card._replace(readings={}) for card in self._cards.get(node_id, [])]
