"""Speeds up the import of large packages."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_gc() -> Iterator[None]:
    """Collect no garbage in this block, and hide all that exists after it from later collections.

    The collector takes a fifth of the time that importing vLLM does, and finds little to free.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
