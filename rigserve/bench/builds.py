"""Every kernel that serving GLM-5 launches, compiled for a card that need not be here."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

import torch

from patches.kernels import offline, portable
from patches.kernels.attention import choose_tiling
from patches.kernels.formats import (
    INDEX_DIM,
    INDEX_ROW_BYTES,
    LATENT,
    PAGE,
    ROTATED,
    ROW_BYTES,
    Norm,
    Rope,
    Span,
    Tokens,
)
from patches.kernels.indexer import MAX_GROUP
from placement.plan import KvCache

_HEADS, _QUERY_RANK, _TOP_K, _PAGES = 32, 2048, 2048, 8192


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _tokens(count: int) -> Tokens:
    return Tokens(
        _empty(count, dtype=torch.int32), _empty(count, dtype=torch.int32), _empty(8, _PAGES, dtype=torch.int32)
    )


def _launches(arch: str) -> Iterator[tuple[str, Callable[[], object]]]:
    rope, numbers, starts = Rope(_empty(64, ROTATED)), _empty(4, dtype=torch.int64), _empty(3, dtype=torch.int32)
    index_cache, index_queries = _empty(_PAGES, PAGE, INDEX_ROW_BYTES, dtype=torch.uint8), _empty(4, _HEADS, INDEX_DIM)
    index_norm = Norm(_empty(INDEX_DIM).float(), 1e-6, _empty(INDEX_DIM).float())
    yield "", partial(portable.locate_tokens, starts, starts, _tokens(4))
    yield "", partial(portable.write_index_keys, _empty(4, INDEX_DIM), numbers, index_norm, rope, index_cache, numbers)
    yield "rotary", partial(portable.rotate_queries, _empty(4, _HEADS, ROTATED), numbers, rope)
    yield "index", partial(portable.index_queries, index_queries, _empty(4, _HEADS), numbers, rope)
    for group in range(1, MAX_GROUP + 1):
        inputs = (index_queries.half(), _empty(4, _HEADS).float(), index_cache, _tokens(4))
        yield f"group {group}", partial(portable.index_logits, *inputs, Span(0, 4, group, _PAGES * PAGE), _TOP_K)
    for kv_cache in get_args(KvCache):
        cache = (
            _empty(_PAGES, PAGE, LATENT + ROTATED)
            if kv_cache == "bf16"
            else _empty(_PAGES, PAGE, ROW_BYTES, dtype=torch.uint8)
        )
        projected = _empty(4, _QUERY_RANK + LATENT + ROTATED)
        norms = Norm(_empty(_QUERY_RANK), 1e-5), Norm(_empty(LATENT), 1e-5)
        yield kv_cache, partial(portable.write_latents, projected, numbers, *norms, rope, cache, numbers, kv_cache)
        for count in (1, 3, 12, 24, 48, 2048):
            tiling = choose_tiling(count, _HEADS, _TOP_K, kv_cache, offline.ARCHITECTURES[arch])
            inputs = (
                _empty(count, _HEADS, LATENT),
                _empty(count, _HEADS, ROTATED),
                cache,
                _empty(count, _TOP_K, dtype=torch.int32),
            )
            yield (
                f"{kv_cache}, {count} tokens",
                partial(portable.sparse_attention, *inputs, _tokens(count), 1.0, kv_cache, tiling),
            )


def build_all(arch: str) -> list[offline.Build]:
    builds = {}
    for variant, launch in _launches(arch):
        for kernel in offline.compile_launches(arch, launch):
            name = kernel.name.strip("_") + (f" ({variant})" if variant else "")
            if kernel.hash not in builds:
                builds[kernel.hash] = offline.inspect(kernel, name, arch)
    return list(builds.values())
