"""Sample the cards' temperature, power and slowdown flags while the other sections run."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rigserve.cluster.host.probe import probe_host
from rigserve.cluster.host.readings import SLOWDOWNS, GpuReading, read_cards
from rigserve.common.errors import UserError
from rigserve.validate.client.counters import samples
from rigserve.validate.client.endpoint import Endpoint
from rigserve.validate.results import CardRecord, Gate, Thermals

_PREFIX = "rigserve_gpu_"
_PERIOD_S = 2


async def server_cards(endpoint: Endpoint) -> list[GpuReading]:
    """Return the cards' readings from the server's metrics, with host names replaced by aliases."""
    cards: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    for sample in await samples(endpoint, (_PREFIX,)):
        if (gpu := sample.labels.get("gpu", "")).isdecimal():
            readings = cards[endpoint.alias(sample.labels.get("host", "")), int(gpu)]
            if (name := sample.name.removeprefix(_PREFIX)) != "readable":
                readings[name] = sample.value
    return [GpuReading(*place, readings) for place, readings in sorted(cards.items())]


class ThermalMonitor:
    """The monitor collects readings from the server's metrics, or from this machine's cards if `local` is set."""

    def __init__(self, endpoint: Endpoint, local: bool) -> None:
        self._endpoint, self._uuids = endpoint, None
        self._samples: list[list[GpuReading]] = []
        self._answering: set[tuple[str, int]] = set()
        """These cards were in the last reading. A server or a host that has died lists none."""
        if local:
            if not (host := probe_host()):
                raise UserError("--local-cards finds no NVIDIA card on this machine")
            self._uuids = host.uuids

    async def sample(self) -> bool:
        """Take one reading, and return whether it found any card."""
        if self._uuids:
            cards = await asyncio.to_thread(read_cards, "this machine", self._uuids)
        else:
            cards = await server_cards(self._endpoint)
        if cards:
            self._samples.append(cards)
        self._answering = {(card.host, card.gpu) for card in cards}
        return bool(cards)

    async def sample_forever(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD_S)
            await self.sample()

    def result(self, during: list[str]) -> Thermals:
        """Summarise the readings. `during` names the sections that ran meanwhile."""
        history: dict[tuple[str, int], list[dict[str, float]]] = defaultdict(list)
        for card in (card for cards in self._samples for card in cards):
            history[card.host, card.gpu].append(card.readings)
        if not any(map(any, history.values())):
            note = "The server does not report its cards. On its own host, give --local-cards."
            return Thermals(status="not measured", notes=[note])
        cards = [_record(*place, readings) for place, readings in history.items()]
        draws = [sum(each) for cards in self._samples if (each := _values([c.readings for c in cards], "power_watts"))]
        lost = sum(any(seen) and not (all(seen) and place in self._answering) for place, seen in history.items())
        notes = [
            f"{host} GPU {gpu} was not measured: it never answered."
            for (host, gpu), seen in history.items()
            if not any(seen)
        ]
        gates = [Gate(name="Cards that stopped answering", value=lost, at_most=0)]
        # A power cap is the owner's choice, and every capped card runs into it.
        if flags := [set(card.slowdowns) - {"power_cap"} for card in cards if card.slowdowns is not None]:
            gates.append(Gate(name="Cards slowed by heat or a fault", value=sum(map(bool, flags)), at_most=0))
        return Thermals(
            samples=len(self._samples),
            during=during,
            hottest_celsius=max((card.hottest_celsius for card in cards if card.hottest_celsius), default=None),
            mean_w=fmean(draws) if draws else None,
            peak_w=max(draws, default=None),
            cards=cards,
            gates=gates,
            notes=notes if flags else [*notes, "Slowdown flags were not measured: the cards do not give them."],
        )


def _values(readings: Sequence[dict[str, float]], name: str) -> list[float]:
    return [each[name] for each in readings if name in each]


def _record(host: str, gpu: int, readings: Sequence[dict[str, float]]) -> CardRecord:
    flags, draws = {name: _values(readings, f"slowdown_{name}") for name in SLOWDOWNS}, _values(readings, "power_watts")
    return CardRecord(
        host=host,
        gpu=gpu,
        hottest_celsius=max(_values(readings, "temperature_celsius"), default=None),
        mean_w=fmean(draws) if draws else None,
        peak_w=max(draws, default=None),
        cap_w=min(_values(readings, "power_limit_watts"), default=None),
        slowdowns=[name for name, seen in flags.items() if any(seen)] if any(flags.values()) else None,
    )
