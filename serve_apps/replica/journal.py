"""Records what another replica needs to continue a streamed answer. The router keeps these bytes, and never reads them.

A journal is a list of 32-bit words: an `Origin`, and then each of the engine's outputs as its length and its tokens.
"""

import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple


def checksum_of(prompt: Sequence[int]) -> int:
    return zlib.crc32(array("I", prompt))


class Origin(NamedTuple):
    """Describes the prompt as the first replica saw it. The answer's usage keeps that replica's counts."""

    prompt_checksum: int
    cached_tokens: int
    cache_creation_tokens: int


class Journal:
    def __init__(self, earlier: bytes) -> None:
        """`earlier` is what earlier calls for this answer have recorded, if there were any."""
        self._earlier, self._unsent = array("I", earlier), array("I")
        self.origin = Origin(*self._earlier[: len(Origin._fields)]) if earlier else None

    def earlier_outputs(self) -> Iterator[list[int]]:
        at = len(Origin._fields)
        while at < len(self._earlier):
            end = at + 1 + self._earlier[at]
            yield self._earlier[at + 1 : end].tolist()
            at = end

    def begin(self, origin: Origin) -> None:
        self.origin = origin
        self._unsent.extend(origin)

    def add(self, tokens: Sequence[int]) -> None:
        self._unsent.extend((len(tokens), *tokens))

    def take(self) -> bytes:
        """Return what has been recorded since the last call."""
        unsent = self._unsent.tobytes()
        del self._unsent[:]
        return unsent
