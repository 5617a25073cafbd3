"""Compile every kernel that serving GLM-5 and GLM-5.3-Flash launches, for a card that need not be present.

Each `_launches` generator yields a label for the variant, and a function that launches it on meta tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import get_args

import torch

from rigserve.bench.processes import in_own_processes
from rigserve.patches.kernels import formats, offline, portable, portable_flash, projection, projection_async
from rigserve.patches.kernels.attention import async_int8
from rigserve.patches.kernels.attention.sparse import Tiling, choose_tiling
from rigserve.patches.kernels.experts import four_bit, grouped
from rigserve.patches.kernels.experts.exl3.portable import run_experts
from rigserve.patches.kernels.experts.exl3.reference import Experts
from rigserve.patches.kernels.experts.marlin import PackedExperts
from rigserve.patches.kernels.experts.shared import Int8Weight
from rigserve.patches.kernels.formats import (
    INDEX_DIM,
    LATENT,
    PAGE,
    ROTATED,
    DcpRank,
    IndexFormat,
    Mix,
    Mixer,
    Norm,
    Ring,
    Rope,
    Router,
    Span,
    Tokens,
)
from rigserve.patches.kernels.indexer import MAX_GROUP
from rigserve.placement.plan import KvCache

_HIDDEN, _HEADS, _NOPE, _QUERY_RANK, _WIDTH, _TOP_K, _PAGES = 6144, 32, 192, 2048, 1024, 2048, 8192


def _empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _tokens(count: int) -> Tokens:
    return Tokens(_empty(count).int(), _empty(count).int(), _empty(8, _PAGES).int())


def _attention_launches(arch: str) -> Iterator[tuple[str, Callable[[], object]]]:
    rope, numbers, starts = Rope(_empty(64, ROTATED)), _empty(4, dtype=torch.int64), _empty(3, dtype=torch.int32)
    yield "", partial(portable.locate_tokens, starts, starts, _tokens(4))
    for count in (4, 2048):
        raw, absorbed = _empty(count, _HEADS, _NOPE + ROTATED), _empty(_HEADS, _NOPE, LATENT)
        yield f"{count} tokens", partial(portable.absorb_queries, raw, absorbed, numbers, rope)
    for kv_cache in get_args(KvCache):
        row_bytes = formats.FP4_ROW_BYTES if kv_cache == "nvfp4" else formats.ROW_BYTES
        cache = _empty(_PAGES, PAGE, LATENT + ROTATED) if kv_cache == "bf16" else _empty(_PAGES, PAGE, row_bytes).byte()
        projected = _empty(4, _QUERY_RANK + LATENT + ROTATED)
        norms = Norm(_empty(_QUERY_RANK), 1e-5), Norm(_empty(LATENT), 1e-5)
        yield kv_cache, partial(portable.write_latents, projected, numbers, *norms, rope, cache, numbers, kv_cache)
        for count in (1, 3, 12, 24, 48, 2048):
            tiling = choose_tiling(count, _HEADS, _TOP_K, kv_cache, offline.ARCHITECTURES[arch])
            queries = _empty(count, _HEADS, LATENT), _empty(count, _HEADS, ROTATED)
            keys = cache, _empty(count, _TOP_K).int(), _tokens(count)
            attend = partial(portable.sparse_attention, *queries, *keys, 1.0, kv_cache, None, tiling)
            yield f"{kv_cache}, {count} tokens", attend
        if kv_cache == "int8":
            tiling = Tiling(16, async_int8.KEYS, 1, async_int8.WARPS)  # Tuning may choose this on any card.
            yield "int8, 16 heads", partial(portable.sparse_attention, *queries, *keys, 1.0, kv_cache, None, tiling)
        if kv_cache != "bf16":
            queries = _empty(12, 2 * _HEADS, LATENT), _empty(12, 2 * _HEADS, ROTATED)
            keys, counts = (cache, _empty(12, _TOP_K).int(), _tokens(12)), _empty(12).int()
            attend = partial(portable.sparse_attention, *queries, *keys, 1.0, kv_cache, counts)
            yield f"{kv_cache}, a DCP rank", attend


def _index_launches(index_format: IndexFormat) -> Iterator[tuple[str, Callable[[], object]]]:
    rope, numbers = Rope(_empty(64, ROTATED)), _empty(4, dtype=torch.int64)
    cache, norm = _empty(_PAGES, PAGE, formats.INDEX_ROW_BYTES).byte(), _empty(INDEX_DIM).float()
    keys = _empty(4, INDEX_DIM), numbers, Norm(norm, 1e-6, norm), rope, cache, numbers
    yield index_format, partial(portable.write_index_keys, *keys, index_format)
    for count in (4, 2048):
        queries = _empty(count, _HEADS, INDEX_DIM), _empty(count, _HEADS), numbers, rope
        yield f"{index_format} index, {count} tokens", partial(portable.index_queries, *queries, index_format)
    rounded = _empty(4, _HEADS, INDEX_DIM, dtype=torch.int8 if index_format == "int8" else torch.float16)
    for group in range(1, MAX_GROUP + 1):
        inputs = (rounded, _empty(4, _HEADS).float(), cache, _tokens(4))
        yield f"group {group}", partial(portable.index_logits, *inputs, Span(0, 4, group, _PAGES * PAGE), _TOP_K)


def _dcp_launches() -> Iterator[tuple[str, Callable[[], object]]]:
    picks = _empty(4, _TOP_K).int()
    yield "", partial(portable.offer_keys, _empty(4, 4096).float(), picks, DcpRank(1, 4), picks.long())
    for ranks in (2, 4, 8):
        yield f"{ranks} ranks", partial(portable.choose_keys, _empty(ranks, 4, _TOP_K).long(), picks)
        yield f"{ranks} ranks", partial(portable.own_keys, picks, DcpRank(1, ranks))


def _projection_launches(arch: str) -> Iterator[tuple[str, Callable[[], object]]]:
    weight = _empty(_HIDDEN // 16, 4 * _QUERY_RANK).int(), _empty(_HIDDEN // projection.GROUP, _QUERY_RANK)
    for count in (8, 16):
        for variant in projection.variants_for(count):
            name = f"{count} tokens, {variant.outputs} outputs, {variant.warps} warps"
            yield name, partial(projection.project, _empty(count, _HIDDEN), *weight, variant)
    for shared in projection_async.variants_for(_HIDDEN, offline.ARCHITECTURES[arch]):
        name = f"32 tokens, {shared.outputs} outputs, {shared.warps} warps"  # Fewer tokens need less of everything.
        yield name, partial(projection.project, _empty(32, _HIDDEN), *weight, shared)


def _expert_launches() -> Iterator[tuple[str, Callable[[], object]]]:
    norm, router = Norm(_empty(_HIDDEN), 1e-5), Router(_empty(256, _HIDDEN), _empty(256).float(), 8, 2.5)
    for count in (8, 32):
        hidden = _empty(count, _HIDDEN)
        yield f"{count} tokens", partial(portable.route, hidden, hidden, norm, router, _empty(count).bool())
    sizes = (_HIDDEN, 2 * _WIDTH), (_WIDTH, _HIDDEN)
    up, down = (Int8Weight(_empty(k // 16, 4 * n).int(), _empty(k // projection.GROUP, n)) for k, n in sizes)
    first, second = (
        PackedExperts(_empty(256, k // 16, 2 * n).int(), _empty(256, k // 16, n).char(), _empty(256).float())
        for k, n in sizes
    )
    tokens, routing = _empty(3, _HIDDEN), (_empty(3, 8).float(), _empty(3, 8).int())
    for each in four_bit.VARIANTS:
        name = f"NVFP4, teams of {each.team}, {each.tiles} tiles"
        run = partial(four_bit.run_experts, tokens, *routing, (first, second), (each, each), tokens)
        yield name, run
        yield f"{name}, shared expert", partial(run, _empty(256, 8).int(), (up, down))
    chunk, spaces = _empty(2048, _HIDDEN), (_empty(8 * 2048, _HIDDEN), _empty(8 * 2048, _HIDDEN))
    routing = _empty(2048, 8).float(), _empty(2048, 8).int()
    yield "NVFP4, 2048 tokens", partial(grouped.run_experts, chunk, *routing, (first, second), spaces, chunk)
    vectors = (_empty(256, *shape).half() for shape in ((2, _HIDDEN), (3, 512), (_HIDDEN,)))
    trellises = Experts(_empty(16).int(), _empty(256, 3).long(), _empty(256, 3).int(), *vectors)
    for count in (2, 16, 256, 2048):
        routing = _empty(count, 8).float(), _empty(count, 8).int()
        yield f"EXL3, {count} tokens", partial(run_experts, _empty(count, _HIDDEN), *routing, trellises)


def _int4_launches() -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield the experts of GLM-5.3-Flash at TP1, whose SwiGLU has a limit."""
    first, second = (
        PackedExperts(_empty(288, k // 16, 2 * n).int(), _empty(288, k // 128, n), limit=limit)
        for k, n, limit in ((4096, 4096, 10.0), (2048, 4096, None))
    )
    few, many = ((_empty(n, 4096), _empty(n, 8).float(), _empty(n, 8).int(), (first, second)) for n in (4, 2048))
    for each in four_bit.VARIANTS:
        name = f"INT4, teams of {each.team}, {each.tiles} tiles"
        yield name, partial(four_bit.run_experts, *few, (each, each), few[0])
    yield "INT4, 2048 tokens", partial(grouped.run_experts, *many, (_empty(8 * 2048, 4096),) * 2, many[0])


def _flash_launches() -> Iterator[tuple[str, Callable[[], object]]]:
    hidden, rank, block, numbers = 4096, 1536, 4608, _empty(4, dtype=torch.int64)
    cache, norms = _empty(64, block, LATENT), (Norm(_empty(rank), 1e-5), Norm(_empty(LATENT), 1e-5))
    yield (
        "Flash",
        partial(portable.write_latents, _empty(4, rank + LATENT), numbers, *norms, None, cache, numbers, "bf16"),
    )
    for count in (1, 4, 2048):
        keys = cache, _empty(count, _TOP_K + 128).int()[:, : _TOP_K + formats.POOL], _tokens(count)
        attend = partial(portable.sparse_attention, _empty(count, 2 * _HEADS, LATENT), None, *keys, 1.0, "bf16")
        yield f"Flash, {count} tokens", attend
        queries = _empty(count, _HEADS, INDEX_DIM), _empty(count, _HEADS).float()
        yield f"Flash, {count} tokens", partial(portable.index_queries, *queries, None, None)
    raw, vector = _empty(4, INDEX_DIM), _empty(INDEX_DIM).float()
    ring, pools = Ring(_empty(64, 2, 8, INDEX_DIM), numbers), _empty(_PAGES, PAGE, formats.INDEX_ROW_BYTES).byte()
    pooling = raw.float(), Norm(vector, 1e-6, vector), ring, pools, _tokens(4)
    yield "", partial(portable_flash.write_pooled_keys, raw, raw, *pooling)
    yield "", partial(portable_flash.expand_pools, _empty(4, 512).int(), numbers.int(), keys[1])
    output, streams, mix = _empty(4, hidden), _empty(4, 4, hidden), Mix(_empty(4, 4).float(), _empty(4, 4, 4).float())
    mixer = Mixer(_empty(24, 4 * hidden).float(), vector, vector, 1e-6, 20), Norm(_empty(hidden), 1e-5)
    yield "first", partial(portable_flash.mix_streams, None, streams, None, *mixer)
    yield "", partial(portable_flash.mix_streams, output, streams, mix, *mixer)
    yield "last", partial(portable_flash.spread_output, output, streams, mix)
    words, slots = _empty(2**20).int(), numbers.int()
    copy = partial(portable_flash.copy_states, formats.StateParts(words, _empty(4, 6).long(), 2**20, 4), slots, words)
    yield "save", partial(copy, None)
    yield "restore", partial(copy, slots)


def _build_for(arch: str) -> list[offline.Build]:
    builds = {}
    indexers, weights = (
        map(_index_launches, get_args(IndexFormat)),
        (_projection_launches(arch), _expert_launches(), _int4_launches()),
    )
    for variant, launch in chain(_attention_launches(arch), *indexers, _dcp_launches(), *weights, _flash_launches()):
        for kernel in offline.compile_launches(arch, launch):
            name = kernel.name.strip("_") + (f" ({variant})" if variant else "")
            if kernel.hash not in builds:
                builds[kernel.hash] = offline.inspect(kernel, name, arch)
    return list(builds.values())


def build_all(archs: Sequence[str]) -> list[offline.Build]:
    """Compile the kernels for each architecture in a process of its own, since Triton compiles on one core."""
    return list(chain.from_iterable(in_own_processes(_build_for, archs)))
