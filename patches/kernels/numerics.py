"""Device functions that the kernels share: rotation, and 8-bit numbers on a card that has no FP8 type."""

import triton
import triton.language as tl

from patches.kernels import formats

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
"""An e4m3 number's bits, moved into place in an fp16, stand for its value over this."""

_HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)

# Per pair of bytes: widen with sign, shift into place, and clear the bits that the sign spilt into.
_E4M3_TO_FP16 = tl.constexpr("""{
.reg .b32 a, b;
prmt.b32 a, $2, 0, 0x9180;  prmt.b32 b, $2, 0, 0xb3a2;
shl.b32 a, a, 7;            shl.b32 b, b, 7;
and.b32 $0, a, 0xbf80bf80;  and.b32 $1, b, 0xbf80bf80;
}""")

# sm_80 converts only 16 integers a clock on each SM. Instead, under the exponent of 128, a byte's low seven bits
# read as 128 + low and its sign bit as 128 or 256; the difference is the byte's value, exactly.
_INT8_TO_SCALED_BF16 = tl.constexpr("""{
.reg .b32 a, b, c, d, minus, zero;
mov.b32 minus, 0xbf80bf80;              mov.b32 zero, 0x80008000;
prmt.b32 a, $2, 0x43, 0x4140;           prmt.b32 b, $2, 0x43, 0x4342;
and.b32 c, a, 0xff80ff80;               and.b32 d, b, 0xff80ff80;
and.b32 a, a, 0xff7fff7f;               and.b32 b, b, 0xff7fff7f;
fma.rn.bf16x2 a, c, minus, a;           fma.rn.bf16x2 b, d, minus, b;
fma.rn.bf16x2 $0, a, $3, zero;          fma.rn.bf16x2 $1, b, $4, zero;
}""")


@triton.jit
def round_up(positive: tl.tensor, dropped_bits: tl.constexpr) -> tl.tensor:
    """The next fp32 whose lowest bits are zero: a BF16 value at 16, a power of two at 23."""
    bits = positive.to(tl.int32, bitcast=True) + ((1 << dropped_bits) - 1)
    return (bits >> dropped_bits << dropped_bits).to(tl.float32, bitcast=True)


@triton.jit
def round_to_integer(values: tl.tensor) -> tl.tensor:
    # At 1.5 x 2^23 an fp32 has no fraction, so the addition rounds to nearest even.
    return (values + 12582912.0) - 12582912.0


@triton.jit
def round_to_e4m3(values: tl.tensor) -> tl.tensor:
    """The nearest e4m3 value, still in fp32. Magnitudes must not exceed 448."""
    binade = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    # Beside this, an fp32's last place is an e4m3's: an eighth of the binade, and 2^-9 among the subnormals.
    anchor = tl.maximum(binade, 0.015625) * 1572864.0
    return (values + anchor) - anchor


@triton.jit
def encode_e4m3(values: tl.tensor) -> tl.tensor:
    bits = (round_to_e4m3(values) / E4M3_OVER_FP16).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    return (((bits >> 7) & 0x7F) | ((bits >> 8) & 0x80)).to(tl.int8)


@triton.jit
def decode_e4m3(codes: tl.tensor, reused: tl.constexpr = False) -> tl.tensor:
    """fp16 values, too small by the factor E4M3_OVER_FP16, from int8 codes. See `decode_int8` for `reused`."""
    if _HAS_PTX:
        values = tl.inline_asm_elementwise(_E4M3_TO_FP16, "=r,=r,r", [codes], tl.float16, is_pure=not reused, pack=4)
    else:
        values = ((codes.to(tl.int32) << 7) & 0xBF80).to(tl.int16).to(tl.float16, bitcast=True)
    return values


@triton.jit
def decode_int8(codes: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if _HAS_PTX and dtype == tl.bfloat16:
        # Called pure, this would be repeated for each product that uses it, on bytes transposed one at a time.
        values = tl.inline_asm_elementwise(
            _INT8_TO_SCALED_BF16, "=r,=r,r,r,r", [codes, scales.to(tl.bfloat16)], tl.bfloat16, is_pure=False, pack=4
        )
    else:
        values = (codes.to(tl.float32) * scales).to(dtype)
    return values


@triton.jit
def index_scale(peak: tl.tensor) -> tl.tensor:
    return round_up(tl.div_rn(tl.maximum(peak, INDEX_PEAK_FLOOR), E4M3_MAX), 23)


@triton.jit
def pair_offsets(width: tl.constexpr, interleaved: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A vector as pairs, of which `rotate` turns the first 32."""
    pair = tl.arange(0, width // 2)
    first, second = 2 * pair, 2 * pair + 1
    if not interleaved:
        first = tl.where(pair < ROTATED // 2, pair, first)
        second = tl.where(pair < ROTATED // 2, pair + ROTATED // 2, second)
    return first, second


@triton.jit
def rotate(first: tl.tensor, second: tl.tensor, table: tl.tensor, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    pair = tl.arange(0, first.shape[-1])
    angles = table + position * ROTATED + pair
    cos = tl.load(angles, pair < ROTATED // 2, 1.0).to(tl.float32)
    sin = tl.load(angles + ROTATED // 2, pair < ROTATED // 2, 0.0).to(tl.float32)
    return first * cos - second * sin, second * cos + first * sin
