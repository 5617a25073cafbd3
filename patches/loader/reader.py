"""Reads files in small pieces, no faster than a cap. Uncapped loads have overheated consumer drives."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import BinaryIO

import numpy as np

from rigserve.common.errors import UserError

CHUNK_BYTES = 1 << 20
"""Small enough to stay in a core's cache from the read to the hash to the write."""
_CREDIT_S = 0.1
"""How much of a pause may be made up afterwards. With none, every late wake-up would lower the rate."""


class Reader:
    """Threads may share one, and then share its cap."""

    def __init__(self, mb_s: float | None = None, on_read: Callable[[int], None] = lambda nbytes: None) -> None:
        self._mb_s, self._on_read = mb_s, on_read
        self._due, self._lock, self._cancelled = time.monotonic(), threading.Lock(), threading.Event()

    def cancel(self) -> None:
        """Every thread's next read raises `CancelledError`."""
        self._cancelled.set()

    def _wait_to_read(self, nbytes: int) -> None:
        if self._mb_s:
            with self._lock:
                now = time.monotonic()
                self._due = due = max(self._due, now - _CREDIT_S) + nbytes / (self._mb_s * 1e6)
            self._cancelled.wait(due - now)
        if self._cancelled.is_set():
            raise CancelledError

    def read(self, file: BinaryIO, start: int, nbytes: int) -> np.ndarray:
        """uint8 [nbytes], the caller's to keep."""
        self._wait_to_read(nbytes)
        data, filled = np.empty(nbytes, np.uint8), 0
        while filled < nbytes:
            try:
                count = os.preadv(file.fileno(), [data[filled:]], start + filled)
            except OSError as error:
                raise UserError(f"cannot read {file.name}: {error.strerror}") from None
            if not count:
                raise UserError(f"{file.name} was cut short while it was being read")
            filled += count
        self._on_read(nbytes)
        return data

    def chunks(self, file: BinaryIO, start: int, end: int, size: int = CHUNK_BYTES) -> Iterator[np.ndarray]:
        for position in range(start, end, size):
            yield self.read(file, position, min(size, end - position))
