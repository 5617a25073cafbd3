"""This module holds one request's tokens, and finds where the last few of them occurred before."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

NGRAMS = (2, 4, 8, 16)
SLICE_TOKENS = 32_768
"""The prompt is indexed this many tokens at a time, so that no single step waits long for it."""
LONGEST_COMPARED = 32
_OUTPUT_ROOM, _SLOTS_PER_TOKEN = 8192, 16
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64)
_BACKWARDS = np.arange(1, LONGEST_COMPARED + 1)

Positions: TypeAlias = NDArray[np.intp]


class NgramIndex:
    """Maps the hash of each n-gram to the position after its latest occurrence.

    A slot holds one position, and a collision overwrites it. That can only lose a match, because `match_lengths`
    compares the tokens themselves.
    """

    def __init__(self, prompt: Sequence[int], capacity: int) -> None:
        self.tokens = np.zeros(capacity, np.int32)
        self.length = self._indexed_to = self._indexed_from = len(prompt)
        self._prompt = prompt
        self._bits = (_SLOTS_PER_TOKEN * (len(prompt) + _OUTPUT_ROOM)).bit_length() - 1
        self._latest = np.zeros(1 << self._bits, np.int32)

    def index_slice(self) -> None:
        """Take in the next slice of the prompt, if one is left. The slices go from the prompt's end to its start."""
        if end := self._indexed_from:
            self._indexed_from = max(end - SLICE_TOKENS, 0)
            first = max(self._indexed_from - LONGEST_COMPARED, 0)
            self.tokens[first:end] = self._prompt[first:end]
            self._index(self._indexed_from, end)

    def append(self, tokens: Sequence[int]) -> None:
        self.tokens[self.length : self.length + len(tokens)] = tokens
        self.length += len(tokens)

    def earlier_ends(self) -> Positions:
        """Return the position after the latest earlier occurrence of each n-gram that ends the text, or 0 for none."""
        slots = self._index(self._indexed_to, self.length)
        self._indexed_to = self.length
        return self._latest[slots].astype(np.intp)

    def match_lengths(self, ends: Positions) -> Positions:
        """Return how many tokens before each of `ends` equal the text's last ones, up to `LONGEST_COMPARED`."""
        before = ends[:, None] - _BACKWARDS[: self.length]
        equal = (self.tokens[before] == self.tokens[self.length - _BACKWARDS[: self.length]]) & (before >= 0)
        lengths: Positions = np.logical_and.accumulate(equal, 1).sum(1)
        return lengths

    def _index(self, start: int, stop: int) -> list[int]:
        """Index the n-grams that end just before each position from `start` up to `stop`, which is left out.

        Return the slots of those that end just before `stop`.
        """
        hashes, last = self.tokens[max(start - NGRAMS[-1], 0) : stop].astype(np.uint64) + 1, []
        for size, multiplier in zip(NGRAMS, _MULTIPLIERS, strict=True):
            if len(hashes) <= size // 2:
                break
            hashes = (hashes[: -size // 2] * multiplier + hashes[size // 2 :]) * multiplier
            slots = hashes[-(stop - start) - 1 :] >> (64 - self._bits)
            np.maximum.at(self._latest, slots[:-1], np.arange(stop - len(slots) + 1, stop, dtype=np.int32))
            last.append(int(slots[-1]))
        return last
