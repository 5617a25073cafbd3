"""This module starts the process of vLLM's engine core before its config exists, so that it can import vLLM meanwhile.

It imports no vLLM itself.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any

from rigserve.common.imports import without_gc

_EXIT_S = 10


def _import_then_run(modules: Sequence[str], tasks: Connection) -> None:
    with without_gc():
        for module in modules:
            import_module(module)
    try:
        os.environ.update(tasks.recv())  # Building a config sets some variables, which a new process would inherit.
        target, kwargs = tasks.recv()
    except EOFError:  # The parent has died.
        return
    target(**kwargs)


class _WaitingProcess(SpawnProcess):
    """This process runs from its creation on. `start` only sends it its task."""

    task: tuple[Callable[..., None], dict[str, Any]]

    def __init__(self, modules: Sequence[str]) -> None:
        theirs, ours = Pipe(duplex=False)
        super().__init__(name="EngineCore", target=_import_then_run, args=(modules, theirs))
        with theirs:
            super().start()
        self._tasks = ours  # The child has got a copy of every earlier attribute, and must not hold this end open.

    def start(self) -> None:
        with self._tasks:
            self._tasks.send(dict(os.environ))
            self._tasks.send(self.task)


_waiting: list[_WaitingProcess] = []


@contextmanager
def waiting_process(modules: Sequence[str]) -> Iterator[None]:
    """Start a process that imports `modules`. It is killed after this block, unless vLLM has taken it."""
    _waiting.append(_WaitingProcess(modules))
    try:
        yield
    finally:
        while _waiting:
            (unused := _waiting.pop()).kill()
            unused.join(_EXIT_S)


class _Context(SpawnContext):
    def Process(self, target: Callable[..., None], name: str, kwargs: dict[str, Any]) -> SpawnProcess:  # type: ignore[override]
        # A process gets a queue, or a binding to a NUMA node, only as it is launched.
        if not _waiting or kwargs["tensor_queue"] or kwargs["vllm_config"].parallel_config.numa_bind:
            return SpawnProcess(target=target, name=name, kwargs=kwargs)
        process = _waiting.pop()
        process.task = target, kwargs
        return process


def get_mp_context() -> SpawnContext:
    """This replaces the function from which vLLM takes its engine core's process."""
    return _Context()
