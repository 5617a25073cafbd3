"""Work that needs fresh processes: for a card's memory, for Triton's driver, or for more cores."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

_DEADLINE_S = 1800

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_own_processes(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """All at once. No child process outlives the call."""
    with ProcessPoolExecutor(len(items), multiprocessing.get_context("spawn")) as pool:
        try:
            return list(pool.map(work, items, timeout=_DEADLINE_S))
        finally:
            for child in multiprocessing.active_children():
                child.kill()
