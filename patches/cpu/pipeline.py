"""Waiting, done so that stages overlap on a few cores as they do on cards."""

import time
from functools import partial
from typing import Any
from unittest import mock

import torch
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.v1.worker.gpu.pp_utils import PPHandler


class SleepingCondition(SpinCondition):
    """vLLM's readers spin for a second after each message, which starves the ranks that have work."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"busy_loop_s": 0})


def nap() -> None:
    """In place of the yield with which the engine spins through a whole step."""
    time.sleep(0.001)


class _DeferringStream:
    """Stands in for both of the handler's CUDA streams. An event is the gloo operations begun since the last."""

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
        """All else on a CPU has finished by the time it returns."""


class GlooHandler(PPHandler):
    """On gloo a broadcast blocks, so each stage would wait for the last one's tokens before its next step."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.main_stream = self.broadcast_stream = _DeferringStream()

    def receive(self, *args: Any, **kwargs: Any) -> Any:
        deferred = partial(self.broadcast_stream.defer, torch.distributed.broadcast)
        with mock.patch.object(torch.distributed, "broadcast", deferred):
            return super().receive(*args, **kwargs)
