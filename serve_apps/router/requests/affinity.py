"""Which replica holds how much of a prompt. The router has no tokenizer, so this works on the prompt's text."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

_ATTRIBUTION = "x-anthropic-billing-header"
"""Claude Code starts a system block with this and a hash that changes with each request. vLLM drops the block."""
_NOT_IN_PROMPT = frozenset({"cache_control", "id", "status", "type", "signature"})
_LEAST_STEP = 128
_MESSAGE_MARKS = 64
_MAX_MARKS = 16_384


class PrefixHash(NamedTuple):
    """Stands for a prompt's first `size` bytes."""

    size: int
    digest: bytes


class Match(NamedTuple):
    size: int = 0
    continues: bool = False
    """The prompt extends the whole of an earlier one. Sharing a system prompt is not that."""


def _texts(value: Any) -> Iterator[str]:
    """A string and a list of one text block give the same, as agents switch between the two."""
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
    """Marks at the ends of the latest messages, and at fixed places about 6% apart. The last is the whole prompt."""
    parts = [part for field in fields for part in _parts(field) if part]
    text = memoryview(b"".join(parts))
    sizes, size = set(list(accumulate(map(len, parts)))[-_MESSAGE_MARKS:]), 0
    while (size := size + max(_LEAST_STEP, size // 16)) < len(text):
        sizes.add(size)
    running, marks, start = hashlib.sha256(hashlib.sha256(salt.encode()).digest()), [], 0
    for size in sorted(sizes):
        running.update(text[start:size])
        marks.append(PrefixHash(size, running.digest()[:12]))
        start = size
    return marks


class Prefixes:
    """What one replica has cached. A prefix is forgotten once a whole pool of other tokens has followed it."""

    def __init__(self, pool_tokens: int) -> None:
        self._pool_tokens, self._computed = pool_tokens, 0
        self._seen: OrderedDict[bytes, tuple[int, bool]] = OrderedDict()

    def record(self, marks: Sequence[PrefixHash], computed_tokens: int = 0) -> None:
        self._computed += computed_tokens
        for mark in marks:
            _, was_whole = self._seen.pop(mark.digest, (0, False))
            self._seen[mark.digest] = self._computed, was_whole or mark is marks[-1]
        oldest = self._computed - self._pool_tokens
        while len(self._seen) > _MAX_MARKS or (self._seen and next(iter(self._seen.values()))[0] < oldest):
            self._seen.popitem(last=False)

    def match(self, marks: Sequence[PrefixHash]) -> Match:
        held = [mark for mark in marks if mark.digest in self._seen]
        continues = any(self._seen[mark.digest][1] for mark in held if mark is not marks[-1])
        return Match(held[-1].size if held else 0, continues)
