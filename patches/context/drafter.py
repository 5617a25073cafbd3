"""This module follows a match in a request's own text, and learns how likely its next tokens are to be right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rigserve.patches.context.index import NgramIndex, Positions

LENGTH_CLASSES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
"""Acceptance is learnt apart for the matches from each of these lengths up to the next."""
PRIOR_ACCEPTANCE = (
    (0.20, 0.30, 0.55, 0.78, 0.88, 0.93, 0.96, 0.97, 0.98, 0.992),
    (0.22, 0.53, 0.72, 0.85, 0.91, 0.94, 0.96, 0.97, 0.98, 0.995),
)
"""A request starts from these rates: the first row for a match anywhere, the second for one that resumes a copy.

They are a little below the rates measured on edits from this repository's history and on its manual.
"""
PRIOR_MISSES, REMEMBERED_MISSES = 3, 20
"""A prior weighs as much as this many observed misses, and a rate forgets what lies further back than that many."""
COPY_TOKENS = 16
"""A match of this length counts as a copy. It is followed until it fails, and no better match is sought."""
RESUME_WINDOW = 256
"""After a change, a copy is expected to resume within this many tokens of where it broke off."""
RESUME_BONUS = 2
"""A match that resumes a copy is preferred to one elsewhere, unless that is longer by more than this."""
HORIZON = 256
_MOST_SCORED = 32
_CLASS_OF_LENGTH = np.searchsorted(LENGTH_CLASSES, np.arange(LENGTH_CLASSES[-1] + HORIZON), side="right") - 1


class Match(NamedTuple):
    """From position `start` on, each token of the text repeats the one `distance` before it."""

    start: int
    distance: int
    resumes: bool


class ContextDrafter:
    """Drafts from one request's text alone, so no request ever sees another's.

    It scores its prediction for every output token, whether or not it was asked to draft that token. So it notices when
    copying starts to pay without spending a step to find out.
    """

    def __init__(self, prompt: Sequence[int], capacity: int) -> None:
        self.index = NgramIndex(prompt, capacity)
        self.match: Match | None = None
        self.copied_to = 0
        """The latest copy reached this position of the text."""
        self._copy_source = 0
        """The latest copy would have taken its next token from this position."""
        self.acceptance = np.array(PRIOR_ACCEPTANCE)
        self._weights = PRIOR_MISSES / (1 - self.acceptance)
        self._most_weights = self._weights * REMEMBERED_MISSES / PRIOR_MISSES

    def extend(self, tokens: Sequence[int]) -> None:
        """Take in verified output tokens, and one more slice of the prompt."""
        self.index.index_slice()
        if unscored := tokens[:-_MOST_SCORED]:
            self.index.append(unscored)
            self.match = None
        for token in tokens[-_MOST_SCORED:]:
            self._score(token)
            self.index.append([token])
            if self.match and self.index.length - self.match.start >= COPY_TOKENS:
                self.copied_to, self._copy_source = self.index.length, self.index.length - self.match.distance
            else:
                self.match = self.look_up()

    def look_up(self) -> Match | None:
        """Return the best match for the end of the text. A tie goes to the one that is being followed."""
        length = self.index.length
        followed = [length - self.match.distance] if self.match else []
        ends = np.concatenate([np.array(followed, np.intp), self._resumptions(), self.index.earlier_ends()])
        lengths = self.index.match_lengths(ends)
        if not lengths.any():
            return None
        resumes = (self._copy_source > 0) & (ends >= self._copy_source) & (ends < self._copy_source + RESUME_WINDOW)
        best = int(np.argmax((lengths + RESUME_BONUS * resumes) * (lengths > 0)))
        return Match(length - int(lengths[best]), length - int(ends[best]), bool(resumes[best]))

    def draft(self, match: Match, skip: int, count: int) -> list[int]:
        """Return the `count` tokens that `match` predicts after the next `skip`. A copy may run on into itself."""
        offsets = np.arange(skip, skip + count) % match.distance
        return list(self.index.tokens[self.index.length - match.distance + offsets].tolist())

    def survival(self, match: Match, skip: int = 0) -> NDArray[np.float64]:
        """Return the chance that the next 1, 2, ... `HORIZON` tokens all hold, given that `skip` before them do."""
        length = min(self.index.length + skip - match.start, LENGTH_CLASSES[-1])
        return np.cumprod(self.acceptance[int(match.resumes), _CLASS_OF_LENGTH[length : length + HORIZON]])

    def _score(self, token: int) -> None:
        """Learn from whether the match predicted `token`, and drop the match if it did not."""
        if match := self.match:
            length = self.index.length
            held = token == self.index.tokens[length - match.distance]
            at = int(match.resumes), _CLASS_OF_LENGTH[min(length - match.start, LENGTH_CLASSES[-1])]
            self._weights[at] = min(self._weights[at] + 1, self._most_weights[at])
            self.acceptance[at] += (held - self.acceptance[at]) / self._weights[at]
            self.match = match if held else None

    def _resumptions(self) -> Positions:
        """Return the positions, soon after the latest copy broke off, that follow the text's last token."""
        if not self._copy_source:
            return np.empty(0, np.intp)
        last = self.index.length - 1
        window = self.index.tokens[self._copy_source - 1 : min(self._copy_source - 1 + RESUME_WINDOW, last)]
        return np.flatnonzero(window == self.index.tokens[last]) + self._copy_source
