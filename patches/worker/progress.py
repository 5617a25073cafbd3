"""Tell the replica how far a rank has got, and why a start failed."""

import logging

from ray.experimental import internal_kv

from rigserve.common.errors import UserError
from rigserve.placement.launch.settings import Launch, RankPhase


def report(launch: Launch, rank: int, phase: RankPhase) -> None:
    if launch.progress_key:
        internal_kv._internal_kv_put(f"{launch.progress_key}/{rank}", phase)


class CauseReporter(logging.Handler):
    """vLLM's engine process logs the error that stops it, and tells its parent only that it stopped."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(logging.ERROR)
        self.key = f"{launch.progress_key}/cause"

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and "failed to start" in record.getMessage():
            error = record.exc_info[1]
            error = getattr(error, "cause", None) or error  # Ray wraps a rank's error with its whole traceback.
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            internal_kv._internal_kv_put(self.key, f"{kind}{error}")
