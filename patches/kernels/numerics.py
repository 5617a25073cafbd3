"""These device functions are shared by the kernels. They apply RoPE, and handle FP8 and FP4 on cards without them."""

import triton
import triton.language as tl

from rigserve.patches.kernels import formats

# A kernel may read a global only if it is a constexpr.
PAGE = tl.constexpr(formats.PAGE)
LATENT = tl.constexpr(formats.LATENT)
ROTATED = tl.constexpr(formats.ROTATED)
TILE = tl.constexpr(formats.TILE)
TILES = tl.constexpr(formats.TILES)
SCALES_AT = tl.constexpr(formats.SCALES_AT)
ROTATED_AT = tl.constexpr(formats.ROTATED_AT)
INDEX_DIM = tl.constexpr(formats.INDEX_DIM)
E4M3_MAX = tl.constexpr(formats.E4M3_MAX)
FP8_SCALE_FLOOR = tl.constexpr(formats.FP8_SCALE_FLOOR)
INDEX_PEAK_FLOOR = tl.constexpr(formats.INDEX_PEAK_FLOOR)
INT8_SCALE_FLOOR = tl.constexpr(formats.INT8_SCALE_FLOOR)

E4M3_OVER_FP16 = tl.constexpr(256.0)
"""When an e4m3 number's bits are moved into place in an fp16, the result is too small by this factor."""

HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)

# This takes one byte of each 16-bit half, sign-extends it, shifts it into place and clears the extra sign bits.
_E4M3_TO_FP16 = "{.reg .b32 a; prmt.b32 a, $1, 0, BYTES; shl.b32 a, a, 7; and.b32 $0, a, 0xbf80bf80;}"
_EVEN_E4M3_TO_FP16 = tl.constexpr(_E4M3_TO_FP16.replace("BYTES", "0xa280"))
_ODD_E4M3_TO_FP16 = tl.constexpr(_E4M3_TO_FP16.replace("BYTES", "0xb391"))

# This turns four codes ($4) and an fp32 scale ($5) into four BF16 values. UNPACK leaves two codes each in a and b,
# such that a x gain + offset is exact. The last addend is -0, because sm_80 multiplies BF16 only with an fma.
_TO_SCALED_BF16 = """{
.reg .b32 a, b, gain, offset, scale, zero;
UNPACK
prmt.b32 scale, $5, 0, 0x3232;          mov.b32 zero, 0x80008000;
fma.rn.bf16x2 a, a, gain, offset;       fma.rn.bf16x2 b, b, gain, offset;
fma.rn.bf16x2 a, a, scale, zero;        fma.rn.bf16x2 b, b, scale, zero;
mov.b32 {$0, $1}, a;                    mov.b32 {$2, $3}, b;
}"""
# sm_80 converts only 16 integers a clock on each SM. But the bits of any n below 256, read as BF16, are n x 2^-133.
# With n = code + 128, a gain of 2^126 and an offset of -1 give code / 128.
_UNPACK_INT8 = """
xor.b32 b, $4, 0x80808080;
prmt.b32 a, b, 0, 0x4140;               prmt.b32 b, b, 0, 0x4342;
mov.b32 gain, 0x7e807e80;               mov.b32 offset, 0xbf80bf80;
"""
# Marlin's codes already have 128 added, and neighbours lie two bytes apart.
_UNPACK_MARLIN = """
prmt.b32 a, $4, 0, 0x4240;              prmt.b32 b, $4, 0, 0x4341;
mov.b32 gain, 0x7e807e80;               mov.b32 offset, 0xbf80bf80;
"""
# The bits move into place as they do for fp16. The gain is 2^120, the difference between the exponents' biases.
_UNPACK_E4M3 = """
prmt.b32 a, $4, 0, 0x9180;              prmt.b32 b, $4, 0, 0xb3a2;
shl.b32 a, a, 4;                        shl.b32 b, b, 4;
and.b32 a, a, 0x87f087f0;               and.b32 b, b, 0x87f087f0;
mov.b32 gain, 0x7b807b80;               mov.b32 offset, 0x80008000;
"""
_INT8_TO_SCALED_BF16 = tl.constexpr(_TO_SCALED_BF16.replace("UNPACK", _UNPACK_INT8))
_MARLIN_TO_SCALED_BF16 = tl.constexpr(_TO_SCALED_BF16.replace("UNPACK", _UNPACK_MARLIN))
_E4M3_TO_SCALED_BF16 = tl.constexpr(_TO_SCALED_BF16.replace("UNPACK", _UNPACK_E4M3))


@triton.jit
def round_up(positive: tl.tensor, dropped_bits: tl.constexpr) -> tl.tensor:
    """Round up to an fp32 whose lowest `dropped_bits` are zero. 16 gives a BF16 value, and 23 a power of two."""
    bits = positive.to(tl.int32, bitcast=True) + ((1 << dropped_bits) - 1)
    return (bits >> dropped_bits << dropped_bits).to(tl.float32, bitcast=True)


@triton.jit
def round_to_integer(values: tl.tensor) -> tl.tensor:
    # At 1.5 x 2^23 an fp32 has no fraction, so the addition rounds to nearest even.
    return (values + 12582912.0) - 12582912.0


@triton.jit
def round_to_e4m3(values: tl.tensor) -> tl.tensor:
    """Return the nearest e4m3 value, still in fp32. Magnitudes must not exceed 448."""
    binade = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    # Adding the anchor makes an fp32's last place equal an e4m3's: an eighth of the binade, or 2^-9 for subnormals.
    anchor = tl.maximum(binade, 0.015625) * 1572864.0
    return (values + anchor) - anchor


@triton.jit
def encode_e4m3(values: tl.tensor) -> tl.tensor:
    bits = (round_to_e4m3(values) / E4M3_OVER_FP16).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    return (((bits >> 7) & 0x7F) | ((bits >> 8) & 0x80)).to(tl.int8)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """Decode the lowest byte of each of `codes` to an fp16 value that is too small by the factor E4M3_OVER_FP16."""
    return ((codes.to(tl.int8).to(tl.int32) << 7) & 0xBF80).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def decode_e4m3_pairs(pairs: tl.tensor, use: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Decode the even and the odd bytes of int16 `pairs` to fp16 values, too small by the factor E4M3_OVER_FP16.

    Call this once for each product, with a different number for `use`. Triton 3.8 passes values that several products
    use through shared memory. Calls that it cannot merge stay in registers, where ptxas merges them.
    """
    if HAS_PTX:
        inputs = (pairs, tl.full(pairs.shape, use, tl.int16))
        even = tl.inline_asm_elementwise(_EVEN_E4M3_TO_FP16, "=r,r,r", inputs, tl.float16, is_pure=True, pack=2)
        odd = tl.inline_asm_elementwise(_ODD_E4M3_TO_FP16, "=r,r,r", inputs, tl.float16, is_pure=True, pack=2)
    else:
        even, odd = decode_e4m3(pairs), decode_e4m3(pairs >> 8)
    return even, odd


@triton.jit
def interleave_four(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))


@triton.jit
def opaque(values: tl.tensor) -> tl.tensor:
    """Return the same values, but hide from Triton's optimiser how they were computed.

    Otherwise it repeats their decoding for each product that uses them, and takes an interleave as a reason to read the
    operands from shared memory without `ldmatrix`.
    """
    if HAS_PTX and values.dtype.primitive_bitwidth == 16:
        values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=2)
    return values


@triton.jit
def threads(loads: tl.constexpr, warps: tl.constexpr) -> tl.tuple:
    """Return the lane, the warp and the load number of each row of a tensor with `loads` rows for each thread."""
    at = tl.arange(0, loads * warps * 32)[:, None]
    return at % 32, at // 32 % warps, at // (32 * warps)


@triton.jit
def in_thread_order(values: tl.tensor) -> tl.tensor:
    """Reorder the columns of [rows, n] so that each quarter of them lies where a product wants one thread's values."""
    quarters = tl.reshape(values, (values.shape[0], 4, values.shape[1] // 8, 2))
    return tl.reshape(tl.permute(quarters, (0, 2, 1, 3)), values.shape)


@triton.jit
def _dequantize(ptx: tl.constexpr, words: tl.tensor, scales: tl.tensor) -> tl.tuple:
    """Run `ptx` on each int32 word of four codes and its fp32 scale. Return the bits of four BF16 values as int16."""
    inputs = (words, scales.to(tl.int32, bitcast=True))
    return tl.inline_asm_elementwise(
        ptx, "=h,=h,=h,=h,r,r", inputs, (tl.int16, tl.int16, tl.int16, tl.int16), is_pure=False, pack=1
    )


@triton.jit
def decode_marlin(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Dequantize the four INT8 weights in each of Marlin's `words`, along two new axes of size 2.

    The first new axis chooses between neighbouring inputs, and the second between the halves of a tile of 16 inputs.
    """
    if HAS_PTX and scales.dtype == tl.bfloat16:
        first, second, third, fourth = _dequantize(_MARLIN_TO_SCALED_BF16, words, scales.to(tl.float32) * 128.0)
        values = tl.join(tl.join(first, second), tl.join(third, fourth)).to(tl.bfloat16, bitcast=True)
    else:
        codes = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)) & 0xFF
        values = (codes - 128).to(scales.dtype) * tl.expand_dims(scales, (-2, -1))
    return values


@triton.jit
def decode_codes(words: tl.tensor, scales: tl.tensor, kv_cache: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Dequantize int8 or e4m3 codes in int32 `words` [rows, n] to [rows, 4 n]. `scales` [rows] must fit BF16."""
    if HAS_PTX and dtype == tl.bfloat16:
        ptx: tl.constexpr = _INT8_TO_SCALED_BF16 if kv_cache == "int8" else _E4M3_TO_SCALED_BF16
        first, second, third, fourth = _dequantize(
            ptx, words, (scales * 128.0 if kv_cache == "int8" else scales)[:, None]
        )
        values = interleave_four(first, second, third, fourth).to(dtype, bitcast=True)
    else:
        codes = interleave_four(words, words >> 8, words >> 16, words >> 24).to(tl.int8)
        exact = codes.to(tl.float32) if kv_cache == "int8" else decode_e4m3(codes).to(tl.float32) * E4M3_OVER_FP16
        values = (exact * scales[:, None]).to(dtype)
    return opaque(values)


@triton.jit
def halves(words: tl.tensor) -> tl.tuple:
    """Split each word into its low and high int16, in a way that costs nothing if they are interleaved again."""
    if HAS_PTX:
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.int16, tl.int16), is_pure=False, pack=1
        )
    else:
        low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    return low, high


@triton.jit
def decode_floats(words: tl.tensor, stored: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Reinterpret int32 `words` [rows, n] as the `stored` floats that they hold, and convert those to `dtype`."""
    if stored.primitive_bitwidth == 32:
        values = words.to(stored, bitcast=True)
    else:
        low, high = halves(words)
        values = tl.interleave(low, high).to(stored, bitcast=True)
    return opaque(values.to(dtype))


@triton.jit
def index_scale(peak: tl.tensor, index_format: tl.constexpr) -> tl.tensor:
    """Return the scale for an index vector whose largest magnitude is `peak`."""
    if index_format == "int8":
        scale = tl.maximum(tl.div_rn(peak, 127.0), INT8_SCALE_FLOOR)
    else:
        scale = round_up(tl.div_rn(tl.maximum(peak, INDEX_PEAK_FLOOR), E4M3_MAX), 23)
    return scale


@triton.jit
def pair_offsets(width: tl.constexpr, interleaved: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets [width / 2] of the first and second value of each pair. `rotate` turns the first 32 pairs."""
    pair = tl.arange(0, width // 2)
    first, second = 2 * pair, 2 * pair + 1
    if not interleaved:
        first = tl.where(pair < ROTATED // 2, pair, first)
        second = tl.where(pair < ROTATED // 2, pair + ROTATED // 2, second)
    return first, second


@triton.jit
def rotate(first: tl.tensor, second: tl.tensor, cos_sin: tl.tensor, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Apply RoPE to the first 32 pairs along the last axis, and leave the rest. `cos_sin` is [positions, 64]."""
    pair = tl.arange(0, first.shape[-1])
    angles = cos_sin + position * ROTATED + pair
    cos = tl.load(angles, pair < ROTATED // 2, 1.0).to(tl.float32)
    sin = tl.load(angles + ROTATED // 2, pair < ROTATED // 2, 0.0).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin
