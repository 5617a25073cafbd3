"""This module reads files in small pieces at a capped rate, because uncapped loads have overheated consumer drives."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import BinaryIO

import numpy as np

from rigserve.common.errors import UserError, file_errors

CHUNK_BYTES = 1 << 20
"""A chunk is small enough to stay in a core's cache from the read to the hash to the write."""
_CREDIT_S = 0.1
"""A reader may catch up on this much of a pause. Without that, every late wake-up would lower the rate."""


class Reader:
    """Reads at most `mb_s` megabytes a second. Threads may share a reader, and then share its cap."""

    def __init__(self, mb_s: float | None = None, on_read: Callable[[int], None] = lambda nbytes: None) -> None:
        self._mb_s, self._on_read = mb_s, on_read
        self._due, self._lock, self._cancelled = time.monotonic(), threading.Lock(), threading.Event()

    def cancel(self) -> None:
        """Make every thread's next read raise `CancelledError`."""
        self._cancelled.set()

    def _wait_to_read(self, nbytes: int) -> None:
        if self._mb_s:
            with self._lock:
                now = time.monotonic()
                self._due = due = max(self._due, now - _CREDIT_S) + nbytes / (self._mb_s * 1e6)
            self._cancelled.wait(due - now)
        if self._cancelled.is_set():
            raise CancelledError

    def pace(self, nbytes: int) -> None:
        """Count bytes that were read elsewhere, such as from the network, and wait for them under the cap."""
        self._wait_to_read(nbytes)
        self._on_read(nbytes)

    def pause(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise CancelledError

    def read(self, file: BinaryIO, start: int, nbytes: int) -> np.ndarray:
        """Return `nbytes` bytes from offset `start`, as a new uint8 array that the caller may keep."""
        self._wait_to_read(nbytes)
        data, filled = np.empty(nbytes, np.uint8), 0
        while filled < nbytes:
            with file_errors("read", file.name):
                count = os.preadv(file.fileno(), [data[filled:]], start + filled)
            if not count:
                raise UserError(f"{file.name} was cut short while it was being read")
            filled += count
        self._on_read(nbytes)
        return data

    def chunks(self, file: BinaryIO, start: int, end: int, size: int = CHUNK_BYTES) -> Iterator[np.ndarray]:
        for position in range(start, end, size):
            yield self.read(file, position, min(size, end - position))
