"""This module changes how vLLM waits, so that stages overlap on a few CPU cores as they do on cards."""

import time
from functools import partial
from typing import Any

import torch
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.v1.worker.gpu.pp_utils import PPHandler

from rigserve.patches.swap import swapped

_RECENT_S, _RECHECK_MS = 1, 10


class SleepingCondition(SpinCondition):
    """Sleeps at once. vLLM's queue readers spin for a second after each message, which starves the busy ranks."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"busy_loop_s": 0})

    def wait(self, timeout_ms: int | None = None) -> None:
        """Look again soon if a message has just been read.

        The writer drops a wake-up that closely follows another, as those of a step with a grammar do. vLLM's spinning
        hides that, and without it the reader would sleep for five seconds.
        """
        recent = time.monotonic() < self.last_read + _RECENT_S
        super().wait(min(timeout_ms or _RECHECK_MS, _RECHECK_MS) if recent else timeout_ms)


def nap() -> None:
    """Sleep briefly, in place of the `sched_yield` on which the engine would spin through a whole step."""
    time.sleep(0.001)


class _DeferringStream:
    """Stands in for both of the handler's CUDA streams. An event lists the gloo operations begun since the last one."""

    def __init__(self) -> None:
        self.begun: list[Any] = []

    def defer(self, operation: Any, *args: Any, **kwargs: Any) -> None:
        self.begun.append(operation(*args, **kwargs, async_op=True))

    def record_event(self) -> list[Any]:
        event, self.begun = self.begun, []
        return event

    def wait_event(self, event: list[Any]) -> None:
        for work in event:
            work.wait()

    def wait_stream(self, stream: Any) -> None:
        """Do nothing, because all other work on a CPU has finished by the time its call returns."""


class GlooHandler(PPHandler):
    """Receives the last stage's tokens asynchronously.

    On gloo a broadcast blocks, so each stage would otherwise wait for those tokens before its next step.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.main_stream = self.broadcast_stream = _DeferringStream()

    def receive(self, *args: Any, **kwargs: Any) -> Any:
        deferred = partial(self.broadcast_stream.defer, torch.distributed.broadcast)
        with swapped(torch.distributed, broadcast=deferred):
            return super().receive(*args, **kwargs)
