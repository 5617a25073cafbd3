"""Names the leading parts of a prompt by their tokens, so that the router knows which KV cache two requests share."""

import hashlib
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple, Self

MAX_SPANS = 512
"""The KV cache is cut into at most this many spans, which bounds the router's work for each request."""

_SIZE_BYTES, _DIGEST_BYTES = 4, 16


class Spans(NamedTuple):
    """A span is a run of whole KV cache blocks. Its digest covers the cache salt and every token up to its end."""

    tokens: int = 0
    """Each span holds this many tokens."""
    digests: tuple[bytes, ...] = ()

    @classmethod
    def of(cls, token_ids: Sequence[int], salt: str, block_tokens: int, pool_blocks: int, lookahead: int = 0) -> Self:
        """Hash a prompt's whole spans. Its last token is left out, because vLLM always computes that again.

        With a drafter, a block also depends on the `lookahead` tokens after it.
        """
        size = block_tokens * math.ceil(pool_blocks / MAX_SPANS)
        running, digests = hashlib.sha256(ascii((size, salt)).encode()), []
        for end in range(size + lookahead, len(token_ids), size):
            running.update(array("q", token_ids[end - size - lookahead : end]))
            digests.append(running.digest()[:_DIGEST_BYTES])
        return cls(size, tuple(digests))

    def packed(self) -> bytes:
        return self.tokens.to_bytes(_SIZE_BYTES) + b"".join(self.digests)

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        starts = range(_SIZE_BYTES, len(data), _DIGEST_BYTES)
        return cls(int.from_bytes(data[:_SIZE_BYTES]), tuple(data[at : at + _DIGEST_BYTES] for at in starts))
