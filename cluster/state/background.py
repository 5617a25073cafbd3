"""Keep calls to Ray off an event loop, since each of them waits for as long as the head is paused.

They get threads of their own, because calls that pile up in the loop's pool would block its other users.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
_log = logging.getLogger("ray.serve")


class Writer:
    """A Writer makes calls in their order on one thread, and logs those that fail."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "rigserve-writer")

    def submit(self, write: Callable[..., None], *args: Any) -> Future[None]:
        def call() -> None:
            try:
                write(*args)
            except Exception as error:
                _log.warning("%s failed: %r", write.__name__, error)

        return self._thread.submit(call)


class Latest(Generic[Value]):
    """A Latest gives the newest result of a read that may hang or fail. At most one read runs at a time."""

    def __init__(self, read: Callable[[], Value | None], first: Value, patience_s: float) -> None:
        """`read` may return None to keep the last value."""
        self._read, self._value, self._patience_s = read, first, patience_s
        self._lock, self._give_up_s = threading.Lock(), 0.0
        self._thread: threading.Thread | None = None

    def get(self) -> Value:
        """Start a read unless one is running, and wait until it ends or is `patience_s` old."""
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._refresh, name="rigserve-reader", daemon=True)
                self._give_up_s = time.monotonic() + self._patience_s
                self._thread.start()
            thread, left_s = self._thread, self._give_up_s - time.monotonic()
        thread.join(max(left_s, 0))
        return self._value

    def _refresh(self) -> None:
        try:
            if (value := self._read()) is not None:
                self._value = value
        except Exception as error:
            _log.warning("%s failed, so its last result stands: %r", self._read.__name__, error)
