"""Run work in fresh processes, to get a card's memory back, to start Triton's driver anew, or to use more cores."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

_DEADLINE_S = 1800

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_own_processes(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Run `work` on all the items at once, with a new process for each. No child process outlives the call."""
    with ProcessPoolExecutor(len(items), multiprocessing.get_context("spawn")) as pool:
        try:
            return list(pool.map(work, items, timeout=_DEADLINE_S))
        finally:
            for child in multiprocessing.active_children():
                child.kill()
