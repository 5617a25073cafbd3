"""Compute the indexer's logits from `int8` index keys, on the integer tensor cores.

sm_80 multiplies INT8 at twice its 16-bit rate, and the keys need no decoding. The queries are small enough to stay in
registers, where Triton would not keep them, so the kernel is written in Gluon. Only a card can run it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from rigserve.patches.kernels.numerics import INDEX_DIM, PAGE

_SUMS = gl.constexpr(gl.NVMMADistributedLayout(version=[2, 0], warps_per_cta=[4, 1], instr_shape=[16, 8]))
_LEFT, _RIGHT = (gl.constexpr(gl.DotOperandLayout(side, _SUMS.value, 4)) for side in (0, 1))
_COPY = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_COPY_SCALES = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
_SWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(16, 1, 8, [1, 0]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

# A score is below 2^21 in magnitude. Read as an fp32, its bits are score x 2^-149 if it is positive, and NaN if it is
# negative. So one saturating multiplication by 2^127 converts it and applies the ReLU, and gives the result x 2^-22.
_RELU, _RELU_GAIN = gl.constexpr("mul.rn.sat.f32 $0, $1, 0f7f000000;"), gl.constexpr(2.0**22)


@gluon.jit
def _copy_pages(buffers: gl.tuple, slot: gl.tensor, cache: gl.tensor, page_stride: int, pages: gl.tuple) -> None:
    """Start to copy the keys and scales of `pages` to one slot of the buffers, as one group. Skip a page of -1."""
    key, dim = gl.arange(0, PAGE, gl.SliceLayout(1, _COPY)), gl.arange(0, INDEX_DIM, gl.SliceLayout(0, _COPY))
    for index in gl.static_range(len(pages)):
        page, at = cache + pages[index].to(gl.int64) * page_stride, slot * len(pages) + index
        scales = (page + PAGE * INDEX_DIM).to(gl.pointer_type(gl.float32)) + gl.arange(0, PAGE, _COPY_SCALES)
        async_copy.async_load(buffers[0].index(at), page + (key[:, None] * INDEX_DIM + dim[None, :]), pages[index] >= 0)
        async_copy.async_load(buffers[1].index(at), scales, pages[index] >= 0)
    async_copy.commit_group()


@gluon.jit
def _load_pages(block_table: gl.tensor, first: gl.tensor, end: gl.tensor, count: gl.constexpr) -> gl.tuple:
    pages: gl.tuple = ()
    for index in gl.static_range(count):
        pages += (gl.load(block_table + first + index, first + index < end, -1),)
    return pages


@gluon.jit(do_not_specialize=["start", "stop"])
def index_logits_int8(
    queries: gl.tensor,
    weights: gl.tensor,
    cache: gl.tensor,
    page_stride: int,
    requests: gl.tensor,
    lengths: gl.tensor,
    pages: gl.tensor,
    pages_stride: int,
    logits: gl.tensor,
    logits_stride: int,
    start: int,
    stop: int,
    top_k: int,
    group: gl.constexpr,
    heads: gl.constexpr,
    block_heads: gl.constexpr,
    block_pages: gl.constexpr,
    slots: gl.constexpr,
) -> None:
    """Do what `indexer._index_logits` does, for int8 `queries` and keys. A part is a run of consecutive pages."""
    first = start + gl.program_id(0) * group
    last = gl.minimum(first + group, stop)
    block_table = pages + gl.load(requests + first).to(gl.int64) * pages_stride
    length = gl.load(lengths + first)
    for member in gl.static_range(1, group):
        length = gl.maximum(length, gl.load(lengths + first + member, first + member < last, 0))
    head = gl.arange(0, block_heads, gl.SliceLayout(1, _COPY))[:, None]
    dim = gl.arange(0, INDEX_DIM, gl.SliceLayout(0, _COPY))[None, :]
    summed = gl.arange(0, block_heads, gl.SliceLayout(0, _SUMS))
    copied: gl.tuple = ()
    gains: gl.tuple = ()
    for member in gl.static_range(group):
        vector = gl.minimum(first + member, last - 1).to(gl.int64) * heads
        copied += (gl.allocate_shared_memory(gl.int8, [block_heads, INDEX_DIM], _SWIZZLED),)
        async_copy.async_load(copied[member], queries + (vector + head) * INDEX_DIM + dim, head < heads)
        gains += (gl.load(weights + vector + summed, summed < heads, 0.0)[None, :] * _RELU_GAIN,)
    async_copy.commit_group()

    # The grid is fixed under a CUDA graph, so the parts divide the pages that are really in use.
    page_count = gl.where(length > top_k, gl.cdiv(length, PAGE), 0)
    share = gl.cdiv(page_count, gl.num_programs(1) * block_pages) * block_pages
    begin = gl.program_id(1) * share
    end = gl.minimum(begin + share, page_count)
    if begin < end:
        ahead: gl.tuple = ()
        for slot in gl.static_range(slots):
            ahead += (_load_pages(block_table, begin + slot * block_pages, end, block_pages),)
        keys = gl.allocate_shared_memory(gl.int8, [slots * block_pages, PAGE, INDEX_DIM], _SWIZZLED)
        scales = gl.allocate_shared_memory(gl.float32, [slots * block_pages, PAGE], _PLAIN)
        for slot in gl.static_range(slots - 1):
            _copy_pages((keys, scales), slot, cache, page_stride, ahead[slot])
        async_copy.wait_group(slots - 1)
        query: gl.tuple = ()
        for member in gl.static_range(group):
            query += (copied[member].permute((1, 0)).load(_RIGHT),)
        # Four lanes hold a key's sums, and each stores one member's. A lane has two of these columns.
        column = gl.arange(0, 8, gl.SliceLayout(0, _SUMS))[None, :]
        out = logits + (first - start + column // 2).to(gl.int64) * logits_stride
        out += gl.arange(0, PAGE, gl.SliceLayout(1, _SUMS))[:, None]
        stored, following = (first + column // 2 < last) & (column % 2 == 0), ahead[slots - 1]

        for turn in range(gl.cdiv(end - begin, block_pages)):
            number = begin + turn * block_pages
            async_copy.wait_group(slots - 2)
            blocks: gl.tuple = ()
            for index in gl.static_range(block_pages):
                at = turn % slots * block_pages + index
                blocks += ((keys.index(at).load(_LEFT), scales.index(at).load(gl.SliceLayout(1, _SUMS))),)
            _copy_pages((keys, scales), (turn + slots - 1) % slots, cache, page_stride, following)
            following = _load_pages(block_table, number + slots * block_pages, end, block_pages)
            for index in gl.static_range(block_pages):
                total = gl.zeros([PAGE, 8], gl.float32, _SUMS)
                for member in gl.static_range(group):
                    scores = mma_v2(blocks[index][0], query[member], gl.zeros([PAGE, block_heads], gl.int32, _SUMS))
                    scores = gl.inline_asm_elementwise(_RELU, "=f,r", [scores], gl.float32, True, 1)
                    total = gl.where(column // 2 == member, gl.sum(scores * gains[member], 1)[:, None], total)
                gl.store(out + (number + index) * PAGE, total * blocks[index][1][:, None], stored)
    async_copy.wait_group(0)
