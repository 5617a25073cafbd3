"""This module decides how many prompt tokens a step takes, and from which requests."""

from collections import deque
from collections.abc import Sequence

TOKEN_GAP_S = 0.75
"""A decoding request should get a token this often while a prompt is prefilled. The goal is to stay under a second."""
FIRST_CAP, SMALLEST_CAP = 256, 64
ADMISSION_TOKENS = 128


class PrefillCap:
    """Limits a step's prompt tokens while other requests decode, and learns the limit from how long such steps take.

    A decoding request waits `stages` steps for each token. The time of those steps depends on the cards and grows with
    the prompt's length, so no fixed limit would do.
    """

    def __init__(self, stages: int, max_tokens: int) -> None:
        self.stages, self.max_tokens = stages, max_tokens
        self.tokens = min(FIRST_CAP, max_tokens)
        self._finished: deque[tuple[float, int]] = deque(maxlen=stages + 1)

    def observe(self, now: float, capped_tokens: int) -> None:
        """Record that a step finished at `now`. `capped_tokens` is its prompt tokens if it reached the cap, else 0."""
        if not capped_tokens:
            self._finished.clear()
        self._finished.append((now, capped_tokens))
        if len(self._finished) > self.stages and (gap := now - self._finished[0][0]) > 0:
            mean = (sum(tokens for _, tokens in self._finished) - self._finished[0][1]) / self.stages
            # Growth is limited, because steps that queue behind a slower one finish together and look too fast.
            self.tokens = min(max(int(mean * min(TOKEN_GAP_S / gap, 1.25)), SMALLEST_CAP), self.max_tokens)


def split_budget(remaining: Sequence[int], budget: int, admitting: bool) -> list[int]:
    """Return each running prompt's share of `budget`. `remaining` has their uncomputed tokens, oldest prompt first.

    The oldest prompt is guaranteed half, so nothing starves. The rest goes to those nearest their end, so a short
    prompt overtakes a long one, and two long ones do not halve each other's speed. vLLM admits waiting requests with
    what is left of the budget, and `admitting` reserves some for them.
    """
    if admitting:
        budget -= min(ADMISSION_TOKENS, budget // 2)
    shares = [0] * len(remaining)
    if remaining:
        shares[0] = min(remaining[0], -(-budget // 2))
    for index in sorted(range(len(remaining)), key=remaining.__getitem__):
        shares[index] += min(remaining[index] - shares[index], budget - sum(shares))
    return shares
