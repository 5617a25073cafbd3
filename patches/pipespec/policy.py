"""This module pauses PipeSpec while its speculative chunks are rarely accepted."""

from collections import deque

WINDOW = 48
MIN_ACCEPTANCE = 0.1
"""This is low because a rolled-back chunk overlaps with work that was due anyway, and so costs little but power."""
BACKOFF_STEPS = 400


class PipeSpecPolicy:
    """Backs off for `BACKOFF_STEPS` when under `MIN_ACCEPTANCE` of the last `WINDOW` chunks were accepted."""

    def __init__(self) -> None:
        self._recent: deque[bool] = deque(maxlen=WINDOW)
        self._backoff = 0

    def should_speculate(self) -> bool:
        """Return whether to draft a speculative chunk. Call it once a step, because it counts the back-off down.

        Speculation resumes after a back-off, since the text may have become easier to draft, as from prose to code.
        """
        self._backoff = max(self._backoff - 1, 0)
        return not self._backoff

    def observe(self, accepted: bool) -> None:
        """Record whether a speculative chunk was accepted or rolled back."""
        self._recent.append(accepted)
        if len(self._recent) == WINDOW and sum(self._recent) < MIN_ACCEPTANCE * WINDOW:
            self._recent.clear()
            self._backoff = BACKOFF_STEPS
