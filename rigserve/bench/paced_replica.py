"""Provides the replica for timing the router. It runs vLLM, and can also repeat one of vLLM's chunks at a fixed rate.

No engine without a GPU writes 3,200 chunks per second, and an engine's own jitter would hide what the router adds.
"""

import asyncio
import json
import time
from typing import Any

from rigserve.serve_apps.replica.engine import Engine
from rigserve.serve_apps.replica.journal import Origin
from rigserve.serve_apps.replica.meter import METER


class PacedEngine(Engine):
    """Answers a request that has a `pace` field with repeated chunks, and passes any other to vLLM."""

    async def _open_link(self, app: Any) -> None:
        async def paced(scope: Any, receive: Any, send: Any) -> None:
            unread = [await receive()]
            if pace := json.loads(unread[0]["body"]).get("pace"):
                await _repeat(send, **pace)
                return

            async def again() -> Any:
                return unread.pop() if unread else await receive()

            await app(scope, again, send)

        await super()._open_link(paced)


async def _repeat(send: Any, event: str, count: int, rate: float) -> None:
    """Send `event` `count` times. Each copy says when it was due, on a clock that all of a host's processes share."""
    meter, start_s = METER.get(), time.monotonic()
    meter.prompt, meter.started = 1, True
    meter.on_prompt()
    if meter.journal:
        meter.journal.begin(Origin(0, 0, 0))
    await send({"type": "http.response.start", "status": 200})
    for number in range(0 if meter.dry_run else count):
        due_s = start_s + number / rate
        await asyncio.sleep(due_s - time.monotonic())
        meter.generated += 1
        if meter.journal:
            meter.journal.add([number])
        body = event.replace("{", f'{{"due":{due_s:.6f},', 1).encode()
        await send({"type": "http.response.body", "body": body, "more_body": True})
    await send({"type": "http.response.body"})
