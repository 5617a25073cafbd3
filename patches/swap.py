"""Steer one call of a long vLLM method by changing what it reads."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def swapped(owner: object, **values: object) -> Iterator[None]:
    """The attributes must exist, so that one renamed by vLLM fails loudly."""
    originals = {name: getattr(owner, name) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name, value in originals.items():
            setattr(owner, name, value)
