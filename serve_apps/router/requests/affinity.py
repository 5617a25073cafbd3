"""Estimates how much of a prompt a replica has cached. The router has no tokenizer, so it hashes the prompt's text."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

_ATTRIBUTION = "x-anthropic-billing-header"
"""Claude Code starts a system block with this and a hash that changes with each request. vLLM drops the block."""
_NOT_IN_PROMPT = frozenset({"cache_control", "id", "status", "type", "signature"})
_MIN_STEP_BYTES = 128
_MESSAGE_HASHES = 64
_MAX_HASHES = 16_384


class PrefixHash(NamedTuple):
    """Identifies a prompt's first `size` bytes."""

    size: int
    digest: bytes


class Match(NamedTuple):
    """Says how many bytes of a prompt a replica has cached."""

    size: int = 0
    continues: bool = False
    """The prompt extends the whole of an earlier one. Sharing only a system prompt does not count."""


def _texts(value: Any) -> Iterator[str]:
    """Yield the text in a JSON value. A string and a list of one text block yield the same, as agents use both."""
    if isinstance(value, str):
        if not value.startswith(_ATTRIBUTION):
            yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for name in sorted(value.keys() - _NOT_IN_PROMPT, reverse=True):  # So `role` comes before `content`.
            yield from _texts(value[name])
    elif value is not None:
        yield f"{value},"


def _parts(field: Any) -> list[bytes]:
    if isinstance(field, list) and field and isinstance(field[0], int):
        return [str(field)[1:-1].encode()]
    return ["".join(_texts(item)).encode() for item in (field if isinstance(field, list) else [field])]


def prefix_hashes(salt: str, fields: Sequence[Any]) -> list[PrefixHash]:
    """Hash the prefixes that end at the latest messages, and at fixed sizes about 6% apart, shortest first.

    The last hash covers the whole prompt.
    """
    parts = [part for field in fields for part in _parts(field) if part]
    text = memoryview(b"".join(parts))
    sizes, size = set(list(accumulate(map(len, parts)))[-_MESSAGE_HASHES:]), 0
    while (size := size + max(_MIN_STEP_BYTES, size // 16)) < len(text):
        sizes.add(size)
    running, hashes, start = hashlib.sha256(hashlib.sha256(salt.encode()).digest()), [], 0
    for size in sorted(sizes):
        running.update(text[start:size])
        hashes.append(PrefixHash(size, running.digest()[:12]))
        start = size
    return hashes


class PrefixIndex:
    """Remembers the prefixes sent to one replica, each until enough tokens have followed it to fill the KV cache."""

    def __init__(self, pool_tokens: int) -> None:
        self._pool_tokens, self._computed = pool_tokens, 0
        self._seen: OrderedDict[bytes, tuple[int, bool]] = OrderedDict()

    def record(self, hashes: Sequence[PrefixHash], computed_tokens: int = 0) -> None:
        """Mark these prefixes as just used, and forget those that `computed_tokens` more tokens would evict."""
        self._computed += computed_tokens
        for prefix in hashes:
            _, was_whole = self._seen.pop(prefix.digest, (0, False))
            self._seen[prefix.digest] = self._computed, was_whole or prefix is hashes[-1]
        oldest = self._computed - self._pool_tokens
        while len(self._seen) > _MAX_HASHES or (self._seen and next(iter(self._seen.values()))[0] < oldest):
            self._seen.popitem(last=False)

    def match(self, hashes: Sequence[PrefixHash]) -> Match:
        held = [prefix for prefix in hashes if prefix.digest in self._seen]
        continues = any(self._seen[prefix.digest][1] for prefix in held if prefix is not hashes[-1])
        return Match(held[-1].size if held else 0, continues)
