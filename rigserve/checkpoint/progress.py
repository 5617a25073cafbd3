"""Run one job per file on a thread pool, and show progress as a bar on a terminal or as occasional lines elsewhere."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from datetime import timedelta
from typing import NamedTuple, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TextColumn

from rigserve.checkpoint.units import format_size
from rigserve.patches.loader.reader import Reader

_REFRESH_S = 0.5
_FIRST_LINE_S = 1.0

Result = TypeVar("Result")


class Limits(NamedTuple):
    """This limits how many jobs run at once, and how many MB per second they read in total."""

    threads: int = 2
    read_mb_s: float | None = None
    line_s: float = 30
    """Without a terminal, progress is printed this often."""


def _status(task: Task, total: int, seconds: float) -> str:
    """Describe the progress. The rate is averaged from the start, as experts convert much faster than attention."""
    status = f"{format_size(task.completed)} of {format_size(total)}"
    if not task.completed:
        return status
    rate = task.completed / seconds
    return f"{status}, {rate / 1e6:,.1f} MB/s, {timedelta(seconds=round(max(0, total - task.completed) / rate))} left"


def run_jobs(
    verb: str, job: Callable[[str, Reader], Result], names: Iterable[str], total: int, limits: Limits, console: Console
) -> dict[str, Result]:
    """Call `job` for each name, and return the results by name. `total` is the bytes that the jobs will read.

    The first error, or Ctrl-C, stops the other jobs at their next read.
    """
    bar = Progress(
        verb, BarColumn(), TextColumn("{task.description}"), console=console, disable=not console.is_terminal
    )
    task_id, began, next_line = bar.add_task("", total=total), time.monotonic(), _FIRST_LINE_S
    reader = Reader(limits.read_mb_s, lambda nbytes: bar.advance(task_id, nbytes))
    with bar, ThreadPoolExecutor(limits.threads) as pool:
        try:
            futures = {name: pool.submit(job, name, reader) for name in names}
            pending = set(futures.values())
            while pending:
                ended, pending = wait(pending, _REFRESH_S, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                seconds = time.monotonic() - began
                bar.update(task_id, description=(status := _status(bar.tasks[0], total, seconds)))
                if bar.disable and (seconds >= next_line or not pending):
                    console.print(f"{verb}: {status}")
                    next_line += limits.line_s
        finally:
            reader.cancel()
            pool.shutdown(cancel_futures=True)
    return {name: future.result() for name, future in futures.items()}
