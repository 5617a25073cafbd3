"""How many prompt tokens a step takes, and whose."""

from collections import deque
from collections.abc import Sequence

TOKEN_GAP_S = 0.75
"""What a decoding request should wait for a token while a prompt is read. The promise is a second."""
FIRST_CAP, SMALLEST_CAP = 256, 64
NEWCOMER_TOKENS = 128


class PrefillCap:
    """A step's prompt tokens while others decode, learnt from the time that such steps take.

    A decoding request waits `stages` steps for each token. What they cost depends on the cards and grows with the
    prompt's length, so no fixed number suits.
    """

    def __init__(self, stages: int, most: int) -> None:
        self.stages, self.most = stages, most
        self.tokens = min(FIRST_CAP, most)
        self._finished: deque[tuple[float, int]] = deque(maxlen=stages + 1)

    def observe(self, now: float, capped_tokens: int) -> None:
        """A step has finished. `capped_tokens` is 0 unless it was filled up to the cap."""
        if not capped_tokens:
            self._finished.clear()
        self._finished.append((now, capped_tokens))
        if len(self._finished) > self.stages and (gap := now - self._finished[0][0]) > 0:
            mean = (sum(tokens for _, tokens in self._finished) - self._finished[0][1]) / self.stages
            # Steps that finish in a bunch, behind a slower one, would look faster than they are.
            self.tokens = min(max(int(mean * min(TOKEN_GAP_S / gap, 1.25)), SMALLEST_CAP), self.most)


def share_out(unread: Sequence[int], budget: int, newcomers: bool) -> list[int]:
    """Tokens for each prompt under way, oldest first. What is left of the budget admits waiting requests.

    The oldest is sure of half, so nothing starves. The rest goes to those nearest their end, so a short prompt passes
    a long one, and two long ones do not halve each other's speed.
    """
    if newcomers:
        budget -= min(NEWCOMER_TOKENS, budget // 2)
    shares = [0] * len(unread)
    if unread:
        shares[0] = min(unread[0], -(-budget // 2))
    for index in sorted(range(len(unread)), key=unread.__getitem__):
        shares[index] += min(unread[index] - shares[index], budget - sum(shares))
    return shares
