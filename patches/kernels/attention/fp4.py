"""These device functions write and read an `nvfp4` row of the latent cache. `formats` gives its layout."""

import triton
import triton.language as tl

from rigserve.patches.kernels import formats, numerics
from rigserve.patches.kernels.numerics import E4M3_MAX, E4M3_OVER_FP16, HAS_PTX, LATENT

ROTATED_AT = tl.constexpr(formats.FP4_ROTATED_AT)
SCALES_AT = tl.constexpr(formats.FP4_SCALES_AT)
_GROUP = tl.constexpr(formats.FP4_GROUP)
_E2M1_MAX = tl.constexpr(formats.E2M1_MAX)
_E4M3_SMALLEST = tl.constexpr(formats.E4M3_SMALLEST)

SHRINK = E4M3_OVER_FP16
"""Keys are decoded too small by this factor, which saves a multiplication of every value."""

# A code's bits, moved into place in a BF16, stand for its value x 2^-126. Multiplying by 2^6 + 2^12 moves the three
# low bits and the sign of two codes. $9 is an fp32 scale that fits BF16.
_PAIR = """
prmt.b32 pair, even, odd, 0x8BYTE; mul.lo.u32 pair, pair, 4160; and.b32 pair, pair, 0x81c081c0;
fma.rn.bf16x2 pair, pair, scale, zero; mov.b32 {OUT}, pair;
"""
_TO_SCALED_BF16 = tl.constexpr(
    """{
.reg .b32 even, odd, pair, scale, zero;
and.b32 even, $8, 0x0f0f0f0f; shr.u32 odd, $8, 4; and.b32 odd, odd, 0x0f0f0f0f;
prmt.b32 scale, $9, 0, 0x3232; mov.b32 zero, 0x80008000;
"""
    + "".join(_PAIR.replace("BYTE", f"{4 + n}8{n}").replace("OUT", f"${2 * n}, ${2 * n + 1}") for n in range(4))
    + "}"
)


@triton.jit
def _encode_e2m1(values: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.abs(values), _E2M1_MAX)
    steps = tl.where(size < 2, 2 * size, tl.where(size < 4, size, size / 2))
    codes = numerics.round_to_integer(steps).to(tl.int32) + tl.where(size < 2, 0, tl.where(size < 4, 2, 4))
    return codes | tl.where(values < 0, 8, 0)


@triton.jit
def encode_unscaled(values: tl.tensor) -> tl.tensor:
    """Encode the rotated part of a key as e4m3 codes, which have no scale."""
    return numerics.encode_e4m3(tl.clamp(values, -E4M3_MAX, E4M3_MAX))


@triton.jit
def store_latent(row: tl.tensor, latent: tl.tensor) -> None:
    """Quantise an fp32 `latent` [512], and store its codes and scales in the row that starts at `row`."""
    groups, row = tl.reshape(latent, (LATENT // _GROUP, _GROUP)), row.to(tl.pointer_type(tl.int8))
    scales = numerics.round_to_e4m3(tl.clamp(tl.div_rn(tl.max(tl.abs(groups), 1), _E2M1_MAX), _E4M3_SMALLEST, E4M3_MAX))
    even, odd = tl.split(tl.reshape(_encode_e2m1(tl.div_rn(groups, scales[:, None])), (LATENT // 2, 2)))
    tl.store(row + tl.arange(0, LATENT // 2), (even | odd << 4).to(tl.int8))
    group = tl.arange(0, LATENT // _GROUP)
    tl.store(row + SCALES_AT + group % 4 * 8 + group // 4, numerics.encode_e4m3(scales))


@triton.jit
def _words(longs: tl.tensor) -> tl.tensor:
    """Split each int64 into its low and high int32, along a new last axis."""
    return tl.join(longs.to(tl.int32), (longs >> 32).to(tl.int32))


@triton.jit
def decode_unscaled(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Decode the e4m3 codes in int64 [rows, n] to values [rows, 8 n], too small by the factor SHRINK."""
    words = tl.reshape(_words(codes), (codes.shape[0], 2 * codes.shape[1]))
    return numerics.decode_codes(words, tl.full([codes.shape[0]], 1 / SHRINK, tl.float32), "fp8", dtype)


@triton.jit
def decode_groups(groups: tl.tensor, scale_codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Dequantize int64 `groups` [rows, n] of 16 codes each to values [rows, 16 n], too small by the factor SHRINK.

    The lowest byte of each of `scale_codes` [rows, n] is its group's e4m3 scale.
    """
    words, scales = _words(groups), numerics.decode_e4m3(scale_codes).to(tl.float32)[:, :, None]
    if HAS_PTX and dtype == tl.bfloat16:
        values = tl.inline_asm_elementwise(
            _TO_SCALED_BF16,
            "=h,=h,=h,=h,=h,=h,=h,=h,r,r",
            [words, (scales * 2.0**126).to(tl.int32, bitcast=True)],
            (tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16),
            is_pure=False,
            pack=1,
        )
    else:
        values = ()
        for shift in tl.static_range(0, 32, 4):
            code = words >> shift
            exact = ((code & 7) << 9 | (code & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
            values += ((exact * 2.0**14 * scales).to(dtype),)
    evens = tl.join(tl.join(values[0], values[4]), tl.join(values[2], values[6]))
    odds = tl.join(tl.join(values[1], values[5]), tl.join(values[3], values[7]))
    ordered = tl.reshape(tl.join(evens, odds), (groups.shape[0], groups.shape[1] * _GROUP))
    return numerics.opaque(ordered.to(dtype, bitcast=True))
