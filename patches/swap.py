"""This module swaps attributes temporarily, to steer one call of a long vLLM method without copying the method."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def swapped(owner: object, **values: object) -> Iterator[None]:
    """Set attributes of `owner` for the duration of the block, then restore them.

    The attributes must already exist, so that one that vLLM has renamed fails loudly.
    """
    originals = {name: getattr(owner, name) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)
