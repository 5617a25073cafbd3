"""Compile kernels without running them."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import triton

from rigserve.patches.swap import swapped

_MAX_THREADS = 16


@contextmanager
def compiling_only() -> Iterator[list[Any]]:
    """Make each launch in the block compile its kernel and leave its outputs unwritten. Yield the list of kernels."""
    kernels, run = [], triton.JITFunction.run

    def compile_only(self: Any, *args: Any, **kwargs: Any) -> None:
        kernels.append(run(self, *args, **kwargs | {"warmup": True}))

    with swapped(triton.JITFunction, run=compile_only):
        yield kernels


@contextmanager
def compiling_in_parallel() -> Iterator[None]:
    """Act as `compiling_only` does, but compile on a pool of threads. The kernels are ready when the block ends."""
    threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool, triton.AsyncCompileMode(pool), compiling_only():
        yield
