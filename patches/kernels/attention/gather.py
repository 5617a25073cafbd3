"""These device functions gather a block of selected keys: their positions, then pages, then rows, then values.

Loading is separate from dequantizing so that a kernel can hold one block's rows while it works on another. Rows are
held as whole words, because a narrower value that lives across loop iterations takes a whole register.
"""

import triton
import triton.language as tl

from rigserve.patches.kernels import formats, numerics
from rigserve.patches.kernels.attention import fp4
from rigserve.patches.kernels.numerics import LATENT, ROTATED, ROTATED_AT, SCALES_AT, TILE

SLICE = tl.constexpr(64)
"""Each load takes this many latent values. Four threads then share an 8-bit row, and need few addresses and scales."""
SLICES = tl.constexpr(formats.LATENT // SLICE.value)


@triton.jit
def load_positions(selected: tl.tensor, first: tl.tensor, count: tl.tensor, block_keys: tl.constexpr) -> tl.tensor:
    """Load `block_keys` entries of a token's `selected` row, starting at `first`. Entries from `count` on are -1."""
    entry = first + tl.arange(0, block_keys)
    return tl.load(selected + entry, entry < count, -1)


@triton.jit
def is_visible(position: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Test 0 <= position < length with one unsigned comparison."""
    return position.to(tl.uint32) < length.to(tl.uint32)


@triton.jit
def load_pages(block_table: tl.tensor, position: tl.tensor, length: tl.tensor, page_rows: tl.constexpr) -> tl.tensor:
    """Look up each position's page in the request's row of the block table, or give -1 if the token cannot see it."""
    return tl.load(block_table + position.to(tl.uint32) // page_rows, is_visible(position, length), -1)


@triton.jit
def _load_words(starts: tl.tensor, valid: tl.tensor, count: tl.constexpr, word: tl.constexpr = tl.int32) -> tl.tensor:
    return tl.load(starts.to(tl.pointer_type(word))[:, None] + tl.arange(0, count), valid[:, None], 0)


@triton.jit
def load_rows(
    cache: tl.tensor,
    page_stride: int,
    row_stride: int,
    page: tl.tensor,
    position: tl.tensor,
    kv_cache: tl.constexpr,
    page_rows: tl.constexpr,
    rotary: tl.constexpr,
) -> tl.tuple:
    """Load the rows' words in slices of equal size, and their scales. A row whose page is -1 reads as zeros.

    A `bf16` row has `rotary` rotated values, which may be 0.
    """
    valid = page >= 0
    rows = cache + page.to(tl.int64) * page_stride + (position.to(tl.uint32) % page_rows).to(tl.int32) * row_stride
    count: tl.constexpr = SLICE * cache.dtype.element_ty.primitive_bitwidth // 32
    words: tl.tuple = ()
    scales: tl.tuple = ()
    if kv_cache == "nvfp4":
        # A thread holds one group of each slice, and finds their eight scales side by side.
        for at in tl.static_range(0, fp4.SCALES_AT, SLICE // 2):
            words += (_load_words(rows + at, valid, 4, tl.int64),)
        scales += (_load_words(rows + fp4.SCALES_AT, valid, 4, tl.int64),)
    elif kv_cache == "bf16":
        for at in tl.static_range(0, LATENT + rotary, SLICE):
            words += (_load_words(rows + at, valid, count),)
    else:
        for at in tl.static_range(0, LATENT, SLICE):
            words += (_load_words(rows + at, valid, count),)
        for at in tl.static_range(0, 2 * ROTATED, SLICE):
            words += (_load_words(rows + ROTATED_AT + at, valid, count),)
        for tile in tl.static_range(LATENT // TILE):
            scales += (tl.load((rows + SCALES_AT).to(tl.pointer_type(tl.float32)) + tile, valid, 0.0),)
    return words, scales


@triton.jit
def dequantize_rows(rows: tl.tuple, stored: tl.constexpr, kv_cache: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    """Turn the result of `load_rows` into slices of keys: SLICES of [keys, 64] for the latent, then the rotated part.

    The rotated part is one slice [keys, 64] for `bf16` rows, and two of [keys, 32] for quantised rows.
    """
    words, scales = rows
    keys: tl.tuple = ()
    for index in tl.static_range(len(words)):
        if kv_cache == "bf16":
            keys += (numerics.decode_floats(words[index], stored, dtype),)
        elif kv_cache == "nvfp4" and index < SLICES:
            keys += (fp4.decode_groups(words[index], scales[0] >> 8 * index, dtype),)
        elif kv_cache == "nvfp4":
            keys += (fp4.decode_unscaled(words[index], dtype),)
        elif index < SLICES:
            keys += (numerics.decode_codes(words[index], scales[index * SLICE // TILE], kv_cache, dtype),)
        else:
            keys += (numerics.decode_floats(words[index], tl.bfloat16, dtype),)
    return keys
