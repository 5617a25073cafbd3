"""Admits less work as the rig's power draw nears the configured limit. It changes no card's settings."""

import asyncio
import logging
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress

from rigserve.serve_apps.router.queueing.admission import Admission
from rigserve.serve_apps.router.queueing.sensors import Sensors

TAPER = 0.15
"""Admission falls from full to none over this last fraction of the limit."""
_PERIOD_S, _METER_S = 2, 5
_MAX_MISSES = 3
_ONE_AT_A_TIME = 1e-9
_log = logging.getLogger("ray.serve")


async def read_meter(command: str) -> float | None:
    """Run the command, which should print one number and perhaps a W. Return the watts, or None if it fails."""
    with suppress(OSError, TimeoutError):
        process = await asyncio.create_subprocess_exec(*shlex.split(command), stdout=asyncio.subprocess.PIPE)
        assert process.stdout
        try:
            async with asyncio.timeout(_METER_S):
                output = b""
                while len(output) < 256 and (part := await process.stdout.read(256)):
                    output += part
                found = re.fullmatch(rb"\s*(\d{1,7}(?:\.\d+)?) ?W?\s*", output)
                return float(found[1]) if found and await process.wait() == 0 else None
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await asyncio.wait_for(process.communicate(), _METER_S)
    return None


class PowerLimiter:
    def __init__(self, limit_w: float, meter: str | None, sensors: Sensors, queues: Sequence[Admission]) -> None:
        self.limit_w, self._meter, self._sensors, self._queues = limit_w, meter, sensors, queues
        self.draw_w: float | None = None
        self._misses = _MAX_MISSES
        self.on_reading(None)

    async def watch(self) -> None:
        while True:
            self.on_reading(await (read_meter(self._meter) if self._meter else self._read_cards()))
            await asyncio.sleep(_PERIOD_S)

    async def _read_cards(self) -> float | None:
        draws = [draw for card in await self._sensors.read() if (draw := card.readings.get("power_watts")) is not None]
        return sum(draws) if draws else None

    def on_reading(self, draw_w: float | None) -> None:
        """Set each queue's headroom from a reading, which is None if it failed.

        Before the first reading and after `_MAX_MISSES` failures in a row, requests run one at a time: a broken meter
        should neither stop the rig nor lift the limit.
        """
        self._misses = self._misses + 1 if draw_w is None else 0
        if 0 < self._misses < _MAX_MISSES:
            return
        if draw_w is None and self.draw_w is not None:
            _log.warning("The power draw cannot be read, so requests now run one at a time")
        self.draw_w = draw_w
        headroom = _ONE_AT_A_TIME if draw_w is None else (1 - draw_w / self.limit_w) / TAPER
        for queue in self._queues:
            queue.headroom = min(max(headroom, 0), 1)
            queue.tick()
