"""This module tells the replica how far a rank's start-up has got, and why a start failed."""

import logging

from ray.experimental import internal_kv

from rigserve.common.errors import UserError
from rigserve.placement.launch.settings import Launch, RankPhase


def report(launch: Launch, rank: int, phase: RankPhase) -> None:
    """Publish the rank's start-up phase in Ray's key-value store, if a replica is watching."""
    if launch.progress_key:
        internal_kv._internal_kv_put(f"{launch.progress_key}/{rank}", phase)


class CauseReporter(logging.Handler):
    """Publishes the error that stops the engine. vLLM logs it, but tells the parent process only that it stopped."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(logging.ERROR)
        self.key = f"{launch.progress_key}/cause"

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and "failed to start" in record.getMessage():
            error = record.exc_info[1]
            error = getattr(error, "cause", None) or error  # Ray wraps a rank's error with its whole traceback.
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            internal_kv._internal_kv_put(self.key, f"{kind}{error}")
