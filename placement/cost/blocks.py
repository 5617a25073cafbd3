"""Predicts how vLLM divides the KV cache into blocks, for a model whose layers keep caches of several kinds.

vLLM sorts the whole model's caches into *groups*. A block serves one group at a time, and holds a page of each cache in
it. So on each stage a block is as large as the group that needs most there, and a request takes blocks from every
group. The rules are those of `vllm/v1/core/kv_cache_planning.py`, and a test holds our results to vLLM's own.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from rigserve.placement.models.layers import Cache, CacheSettings, round_up
from rigserve.placement.models.shape import ModelShape

STATE_BLOCKS = 3
"""Without draft tokens, a request holds its running state, the last cached one, and a checkpoint made in prefill."""


class _Member(NamedTuple):
    layer: int
    cache: Cache


_Bucket = list[list[_Member]]
"""The caches that could share a group, in one list for each page size."""


def _ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def _buckets(members: Sequence[_Member]) -> list[_Bucket]:
    buckets: dict[object, dict[int, list[_Member]]] = {}
    for member in members:
        cache = member.cache
        by_size = buckets.setdefault((cache.kind, cache.block_tokens, cache.window, cache.replicated), {})
        by_size.setdefault(cache.page_bytes, []).append(member)
    return [list(by_size.values()) for by_size in buckets.values()]


def _counts_for_equal_pages(buckets: Sequence[_Bucket]) -> list[int]:
    """Return each bucket's number of groups. A group has as many layers as the smallest bucket, or a few more."""
    sizes = [len(bucket[0]) for bucket in buckets]
    layers = max(sizes) if max(sizes) < 1.5 * min(sizes) else min(sizes)
    return [_ceil_div(size, layers) for size in sizes]


def _counts_for_mixed_pages(buckets: Sequence[_Bucket]) -> list[int]:
    """Return each bucket's number of groups, so that the groups come out about equally wide.

    A bucket with equally many pages of each size repeats one pattern, and only such a bucket can be dealt out evenly.
    """
    repeats = [len(bucket[0]) if len(set(map(len, bucket))) == 1 else 0 for bucket in buckets]
    least = max(count * (len(bucket) > 1) for count, bucket in zip(repeats, buckets, strict=True))
    counts = [1] * len(buckets)
    if least:
        per_group = min(range(least, max(repeats) + 1), key=lambda n: (sum(-count % n for count in repeats), -n))
        counts = [_ceil_div(count, per_group) or 1 for count in repeats]
    # Caches that do not grow with the context are then dealt out until none of their groups is the widest.
    flexible = [bucket[0][0].cache.kind in ("state", "ring", *["window"] * (not least)) for bucket in buckets]
    widest = max(
        sum((1 if flexes else _ceil_div(len(same), count)) * same[0].cache.page_bytes for same in bucket)
        for bucket, count, flexes in zip(buckets, counts, flexible, strict=True)
    )
    return [
        max(count, flexes * _ceil_div(sum(map(len, bucket)), max(1, widest // bucket[0][0].cache.page_bytes)))
        for bucket, count, flexes in zip(buckets, counts, flexible, strict=True)
    ]


def _groups(members: Sequence[_Member]) -> Iterator[list[_Member]]:
    buckets, equal = _buckets(members), len({member.cache.page_bytes for member in members}) == 1
    counts = (_counts_for_equal_pages if equal else _counts_for_mixed_pages)(buckets)
    for bucket, count in zip(buckets, counts, strict=True):
        yield from (list(chain.from_iterable(same[first::count] for same in bucket)) for first in range(count))


class BlockPool:
    """Gives the size of a block on any stage, and the number of blocks that a request takes."""

    def __init__(self, shape: ModelShape, settings: CacheSettings, in_flight_tokens: int, dcp: int = 1) -> None:
        """`in_flight_tokens` is the most that all the steps in flight can hold. A window must keep those too."""
        self._drafts, self._in_flight, self._paged_only = settings.drafts, in_flight_tokens, shape.family.PAGED_ONLY
        members = [
            _Member(min(layer, shape.layers - 1), cache)  # The drafter runs beside the last layer.
            for layer in range(shape.layers + shape.mtp_layers * (settings.drafts > 0))
            for cache in shape.family.caches(layer, settings)
        ]
        groups = [members] if self._paged_only else list(_groups(members))
        self._caches = [group[0].cache for group in groups]
        self._stride = math.lcm(*(member.cache.stride for member in members))
        self._totals = []
        """For each group, the bytes of its pages on all the layers before each one."""
        for group in groups:
            on_layer = [0] * shape.layers
            for layer, cache in group:
                on_layer[layer] += cache.page_bytes
            self._totals.append([0, *accumulate(on_layer)])
        self.block_tokens = dcp * min(cache.block_tokens for _, cache in members if cache.kind == "context")
        """The tokens of context that one block holds, over all the DCP ranks that share it."""
        self.token_bytes = sum(cache.token_bytes for _, cache in members) / dcp
        """What a token adds to the caches of all the layers on one rank, without padding."""
        self._request_blocks: dict[int, int] = {}

    def block_bytes(self, start: int, end: int) -> int:
        """Return the size of a block on the stage that holds the layers `[start, end)`."""
        if self._paged_only:
            return self._totals[0][end] - self._totals[0][start]
        return round_up(max(total[end] - total[start] for total in self._totals), self._stride)

    def request_blocks(self, context: int) -> int:
        """Return the most blocks that a request of this length takes."""
        if context not in self._request_blocks:
            self._request_blocks[context] = sum(self._blocks_of(cache, context) for cache in self._caches)
        return self._request_blocks[context]

    def _blocks_of(self, cache: Cache, context: int) -> int:
        if cache.kind == "context":
            return _ceil_div(context, self.block_tokens)
        if cache.kind == "window":
            return _ceil_div(min(cache.window - 1 + self._in_flight, context), cache.block_tokens) + 1
        return STATE_BLOCKS + self._drafts if cache.kind == "state" else 1

    def tokens(self, blocks: int, context: int) -> int:
        """Return the pool as vLLM prints it: the tokens that so many blocks hold in requests of this length.

        If not even one such request fits, return the length of one that would.
        """
        if self._paged_only:
            return blocks * self.block_tokens
        needed = self.request_blocks(context)
        if blocks > needed:  # vLLM keeps one block back.
            return blocks * context // needed
        return max(0, _ceil_div(context, self.block_tokens) - (needed + 1 - blocks)) * self.block_tokens

    def pool_token_bytes(self, block_bytes: int, context: int) -> int:
        """Return what a token of that pool takes on a stage, with its share of the states, windows and padding."""
        if self._paged_only:
            return _ceil_div(block_bytes, self.block_tokens)
        return _ceil_div(block_bytes * self.request_blocks(context), context)
