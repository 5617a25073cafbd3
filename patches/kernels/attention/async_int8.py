"""Compute sparse attention over `int8` rows that are copied to shared memory as they are stored.

`sparse` passes dequantized keys through shared memory, whose bandwidth then limits a large batch. This kernel moves
half of those bytes: it copies the codes with `cp.async`, and dequantizes them in registers, once for each product. That
also leaves room for 64 keys at a time, which halves the reads of the queries. Codes are read as pairs of bytes, which
`ldmatrix` can transpose, so the even and the odd dimensions are multiplied apart.

Each of a row's four tiles is refilled as soon as it has been used. Triton's pipeliner cannot do that, so the kernel is
written in Gluon, Triton's dialect with explicit layouts. Gluon has no interpreter, so only a card can run it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from rigserve.patches.kernels import formats
from rigserve.patches.kernels.numerics import LATENT, PAGE, ROTATED, ROTATED_AT, SCALES_AT, TILE, TILES

KEYS, WARPS = 64, 4
_LOWEST, _PAIRS = gl.constexpr(formats.LOWEST), gl.constexpr(formats.TILE // 2)
_SUMS = gl.constexpr(gl.NVMMADistributedLayout(version=[2, 0], warps_per_cta=[1, WARPS], instr_shape=[16, 8]))
_LEFT, _RIGHT = (gl.constexpr(gl.DotOperandLayout(side, _SUMS.value, 2)) for side in (0, 1))
# Four lanes copy a row, so that a thread holds the addresses of only two rows.
_COPY, _COPY_SCALES = (gl.constexpr(gl.BlockedLayout([1, n], [8, 4], [WARPS, 1], [1, 0])) for n in (8, 1))
_WIDE = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [WARPS, 1], [1, 0]))
_SWIZZLED, _PLAIN = (gl.constexpr(gl.SwizzledSharedLayout(8, 1, phases, [1, 0])) for phases in (8, 1))

_SHRINK = gl.constexpr(128.0)
# This gives the even and the odd codes, too small by _SHRINK, in the way that `numerics` explains.
_TO_BF16 = gl.constexpr("""{
.reg .b32 even, odd, gain, offset; mov.b32 gain, 0x7e807e80; mov.b32 offset, 0xbf80bf80; shr.u32 odd, $2, 8;
lop3.b32 even, $2, 0x00ff00ff, 0x00800080, 0x6a;    lop3.b32 odd, odd, 0x00ff00ff, 0x00800080, 0x6a;
fma.rn.bf16x2 $0, even, gain, offset;               fma.rn.bf16x2 $1, odd, gain, offset;
}""")
# A stored scale is a BF16 value, so two fit one register.
_PACK_SCALES = gl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;")
_MULTIPLY = gl.constexpr("{.reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero;}")


@gluon.jit
def _decode(tile: gl.shared_memory_descriptor) -> gl.tuple:
    return gl.inline_asm_elementwise(_TO_BF16, "=r,=r,r", [tile.load(_RIGHT)], (gl.bfloat16, gl.bfloat16), True, 2)


@gluon.jit
def _copy(buffer: gl.shared_memory_descriptor, starts: gl.tensor, valid: gl.tensor) -> None:
    """Start to copy 128 bytes from each of `starts`, and end a group of copies. An invalid row becomes zeros."""
    sources = starts.to(gl.pointer_type(buffer.dtype))[:, None] + gl.arange(0, 64, gl.SliceLayout(0, _COPY))[None, :]
    async_copy.async_load(buffer, sources, valid[:, None])
    async_copy.commit_group()


@gluon.jit
def _copy_tails(
    scales: gl.shared_memory_descriptor, tails: gl.shared_memory_descriptor, rows: gl.tensor, valid: gl.tensor
) -> None:
    """Start to copy the rows' scales and rotated parts, as one group."""
    by_row: gl.constexpr = gl.SliceLayout(1, _COPY_SCALES)
    starts = gl.convert_layout((rows + SCALES_AT).to(gl.pointer_type(gl.float32)), by_row)
    sources = starts[:, None] + gl.arange(0, TILES, gl.SliceLayout(0, _COPY_SCALES))[None, :]
    async_copy.async_load(scales.permute((1, 0)), sources, gl.convert_layout(valid, by_row)[:, None])
    _copy(tails, rows + ROTATED_AT, valid)


@gluon.jit
def _sum_in_thread(values: gl.tensor) -> gl.tensor:
    """Sum the keys that each thread holds, which needs no exchange between threads."""
    return gl.sum(gl.sum(gl.reshape(values, (values.shape[0], values.shape[1] // 32, 16, 2)), 3), 1)


@gluon.jit
def _load_pages(block_table: gl.tensor, position: gl.tensor, length: gl.tensor) -> gl.tensor:
    """Do what `gather.load_pages` does."""
    return gl.load(block_table + position.to(gl.uint32) // PAGE, position.to(gl.uint32) < length.to(gl.uint32), -1)


@gluon.jit
def attend_async(
    latent: gl.tensor,
    token_stride: int,
    head_stride: int,
    rotated: gl.tensor,
    cache: gl.tensor,
    page_stride: int,
    row_stride: int,
    selected: gl.tensor,
    selected_stride: int,
    requests: gl.tensor,
    lengths: gl.tensor,
    counts: gl.tensor,
    pages: gl.tensor,
    pages_stride: int,
    out: gl.tensor,
    log_sums: gl.tensor,
    scale_log2: float,
    top_k: int,
    heads: gl.constexpr,
    block_heads: gl.constexpr,
    block_keys: gl.constexpr,
) -> None:
    """Attend from BF16 queries to one part of their keys. The grid and the arguments are those of `sparse._attend`."""
    token, part, parts = gl.program_id(0).to(gl.int64), gl.program_id(1), gl.num_programs(1)
    start, step, first_head = part * block_keys, parts * block_keys, gl.program_id(2) * block_heads
    entry = gl.arange(0, block_keys, gl.SliceLayout(1, _COPY))
    selected += token * selected_stride
    position = gl.load(selected + start + entry, start + entry < top_k, -1)
    block_table = pages + gl.load(requests + token).to(gl.int64) * pages_stride
    length = gl.load(lengths + token)
    count = gl.minimum(length if counts is None else gl.load(counts + token), top_k)

    head = first_head + gl.arange(0, block_heads, gl.SliceLayout(1, _WIDE))[:, None]
    latent += token * token_stride + head * head_stride + gl.arange(0, TILE, gl.SliceLayout(0, _WIDE))[None, :]
    loaded: gl.tuple = ()
    for index in gl.static_range(TILES):
        loaded += (gl.load(latent + index * TILE, head < heads, 0.0),)
    page = _load_pages(block_table, gl.where(start + entry < count, position, -1), length)
    tail_query = gl.allocate_shared_memory(gl.bfloat16, [block_heads, ROTATED], _SWIZZLED)
    head = first_head + gl.arange(0, block_heads, gl.SliceLayout(1, _COPY))
    _copy(tail_query, rotated + token * heads * ROTATED + head * ROTATED, head < heads)
    tails = gl.allocate_shared_memory(gl.bfloat16, [block_keys, ROTATED], _SWIZZLED)
    stored_scales = gl.allocate_shared_memory(gl.float32, [TILES, block_keys], _PLAIN)
    rows = cache + page.to(gl.int64) * page_stride + (position & PAGE - 1) * row_stride
    _copy_tails(stored_scales, tails, rows, page >= 0)
    tiles: gl.tuple = ()
    for index in gl.static_range(TILES):
        tiles += (gl.allocate_shared_memory(gl.int16, [block_keys, _PAIRS], _SWIZZLED),)
        _copy(tiles[index], rows + index * TILE, page >= 0)
    query: gl.tuple = ()
    acc: gl.tuple = ()
    for index in gl.static_range(TILES):
        halves = gl.split(gl.reshape(loaded[index], (block_heads, _PAIRS, 2)))
        for half in gl.static_range(2):
            query += (gl.allocate_shared_memory(gl.bfloat16, [block_heads, _PAIRS], _SWIZZLED, halves[half]),)
            acc += (gl.zeros([block_heads, _PAIRS], gl.float32, _SUMS),)

    zeros = gl.zeros([block_heads, block_keys], gl.float32, _SUMS)
    peak, totals = gl.full([block_heads], _LOWEST, gl.float32, gl.SliceLayout(1, _SUMS)), _sum_in_thread(zeros)
    # A part with no keys takes one empty turn. A path around the loop would cost registers that spill.
    stop = gl.maximum(count, start + 1)
    gl.assume(start < stop)
    for first in range(start, stop, step):
        position = gl.load(selected + first + step + entry, first + step + entry < count, -1)
        async_copy.wait_group(TILES // 2)
        scores = mma_v2(tail_query.load(_LEFT), tails.permute((1, 0)).load(_RIGHT), zeros) * (1 / _SHRINK)
        scales: gl.tuple = ()
        for index in gl.static_range(TILES):
            if index == TILES // 2:
                page = _load_pages(block_table, position, length)
                async_copy.wait_group(0)
            even, odd = _decode(tiles[index].permute((1, 0)))
            scale = stored_scales.slice(index, 1).load(_SUMS)
            scales += (gl.inline_asm_elementwise(_PACK_SCALES, "=r,f,f", [scale], gl.bfloat16, True, 2),)
            sums = mma_v2(query[2 * index + 1].load(_LEFT), odd, mma_v2(query[2 * index].load(_LEFT), even, zeros))
            scores += sums * scale
        # Every stored scale is positive, so a zero marks a row that the token cannot see.
        scores = gl.where(scale != 0, scores * (scale_log2 * _SHRINK), float("-inf"))
        new_peak = gl.maximum(peak, gl.max(scores, 1))
        rows = cache + page.to(gl.int64) * page_stride + (position & PAGE - 1) * row_stride
        _copy_tails(stored_scales, tails, rows, page >= 0)
        probs, rescale = gl.exp2(scores - new_peak[:, None]), gl.exp2(peak - new_peak)[:, None]
        totals = _sum_in_thread(probs) + totals * gl.convert_layout(rescale, totals.type.layout)
        rounded = probs.to(gl.bfloat16)
        updated: gl.tuple = ()
        for index in gl.static_range(TILES):
            weights = gl.inline_asm_elementwise(_MULTIPLY, "=r,r,r", [rounded, scales[index]], gl.bfloat16, True, 2)
            weights = gl.allocate_shared_memory(gl.bfloat16, weights.shape, _SWIZZLED, weights).load(_LEFT)
            values = _decode(tiles[index])
            for half in gl.static_range(2):
                updated += (mma_v2(weights, values[half], acc[2 * index + half] * rescale),)
            _copy(tiles[index], rows + index * TILE, page >= 0)
        acc, peak = updated, new_peak

    async_copy.wait_group(0)
    # With any key the total is at least 1, and with none this leaves zeros.
    total = gl.convert_layout(gl.maximum(gl.sum(totals, 1), 0.5), gl.SliceLayout(1, _SUMS))
    head = gl.arange(0, block_heads, gl.SliceLayout(1, _SUMS))
    vector, real = (token * heads + first_head) * parts + part, head < heads - first_head
    gain = (_SHRINK / total)[:, None]
    gl.store(log_sums + vector + head * parts, peak + gl.log2(total), real)
    words = (out + vector * LATENT).to(gl.pointer_type(gl.int32)) + head[:, None] * parts * (LATENT // 2)
    words += gl.arange(0, _PAIRS, gl.SliceLayout(0, _SUMS))[None, :]
    for index in gl.static_range(TILES):
        both = [acc[2 * index + 1] * gain, acc[2 * index] * gain]
        packed = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,f,f", both, gl.int32, True, 1)
        gl.store(words + index * _PAIRS, packed, real[:, None])
