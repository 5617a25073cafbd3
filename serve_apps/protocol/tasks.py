"""Race coroutines."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def first_of(*racers: Coroutine[Any, Any, Any]) -> Any:
    """The result or the error of whichever ends first. The others are cancelled, and have ended on return."""
    tasks = [asyncio.create_task(racer) for racer in racers]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
