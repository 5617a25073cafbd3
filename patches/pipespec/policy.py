"""Stop betting while chunk B rarely stands."""

from collections import deque

WINDOW = 48
WORTHWHILE = 0.1
"""A lost bet hides behind work that was due anyway, so it costs little but power."""
REST_STEPS = 400


class PipeSpecPolicy:
    def __init__(self) -> None:
        self._recent: deque[bool] = deque(maxlen=WINDOW)
        self._resting = 0

    def worth_placing(self) -> bool:
        """Ask once a step. After a rest it tries again, since the text may have changed from prose to code."""
        self._resting = max(self._resting - 1, 0)
        return not self._resting

    def settle(self, stood: bool) -> None:
        self._recent.append(stood)
        if len(self._recent) == WINDOW and sum(self._recent) < WORTHWHILE * WINDOW:
            self._recent.clear()
            self._resting = REST_STEPS
