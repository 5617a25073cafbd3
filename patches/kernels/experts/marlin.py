"""Read NVFP4 and INT4 experts in Marlin's layout. Our kernels share that layout, so that weights are held once.

`words` is int32 [experts, inputs / 16, outputs x 2]. Of the 128 words for 64 outputs, number 16 g + 4 q + j holds
outputs 16 j + g and 16 j + g + 8, at inputs 2 q, 2 q + 1, 2 q + 8 and 2 q + 9.

In NVFP4, 16 inputs share a scale, which is the five exponent bits and three first fraction bits of an fp16. A word's
two scales are bytes j % 2 and j % 2 + 2 of word 2 g + j // 2 of the 16. In INT4, a code is its value plus 8, and 128
inputs share a scale in the activations' dtype. A word's two scales are numbers 8 g + 2 j and 8 g + 2 j + 1 of the 64.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import numerics
from rigserve.placement.models.quantization import INT4
from rigserve.placement.tuning.workload import ExpertFormat

OUTPUTS, TILE, INT4_GROUP = tl.constexpr(64), tl.constexpr(16), tl.constexpr(INT4.group)
_GAIN = tl.constexpr(2.0**-112)
"""This undoes the 2^112 by which our decoded weights exceed Marlin's, for which the multipliers were made."""

# As in `attention.fp4`, a multiplication moves two codes into place as BF16, where they stand for their values x
# 2^-126. $9 has the two outputs' scales in place. Setting their highest exponent bits multiplies them by 2^112.
_PAIR = """
and.b32 pair, SOURCE, MASK; mul.lo.u32 pair, pair, SPREAD; and.b32 pair, pair, 0x81c081c0;
fma.rn.bf16x2 pair, pair, SCALE, zero; mov.b32 {OUT}, pair;
"""
_NVFP4_TO_BF16 = tl.constexpr(
    """{
.reg .b32 upper, pair, first, second, zero; .reg .b16 low, high;
lop3.b32 pair, $9, 0x0ff00ff0, 0x70007000, 0xea; mov.b32 {low, high}, pair;
mov.b32 first, {low, low}; mov.b32 second, {high, high}; shr.u32 upper, $8, 8; mov.b32 zero, 0x80008000;
"""
    + "".join(
        _PAIR.replace("SOURCE", ("$8", "upper")[n // 2])
        .replace("SCALE", ("first", "second")[n // 2])
        .replace("MASK", ("0x000f000f", "0x00f000f0")[n % 2])
        .replace("SPREAD", ("4160", "260")[n % 2])
        .replace("OUT", f"${2 * n}, ${2 * n + 1}")
        for n in range(4)
    )
    + "}"
)
# The bits 0x4300 with a code in the lowest four are 128 + code in BF16, from which 136 is subtracted exactly.
_INT4_TO_BF16 = tl.constexpr(
    """{
.reg .b32 pair, first, second, one, offset, zero; .reg .b16 low, high;
mov.b32 {low, high}, $9; mov.b32 first, {low, low}; mov.b32 second, {high, high};
mov.b32 one, 0x3f803f80; mov.b32 offset, 0xc308c308; mov.b32 zero, 0x80008000;
"""
    + "".join(
        f"""
shr.u32 pair, $8, {4 * n}; lop3.b32 pair, pair, 0x000f000f, 0x43004300, 0xea; fma.rn.bf16x2 pair, pair, one, offset;
fma.rn.bf16x2 pair, pair, {("first", "second")[n // 2]}, zero; mov.b32 {{${2 * n}, ${2 * n + 1}}}, pair;
"""
        for n in range(4)
    )
    + "}"
)


class PackedExperts(NamedTuple):
    """These are a layer's fused gate and up projections, or its down projections, in Marlin's layout."""

    words: torch.Tensor
    """int32 [experts, inputs / 16, outputs x 2]."""
    scales: torch.Tensor
    """[experts, inputs / 16, outputs] of one byte each in NVFP4, and [experts, inputs / 128, outputs] in INT4."""
    multipliers: torch.Tensor | None = None
    """fp32 [experts]: NVFP4's global scales. INT4 has none."""
    limit: float | None = None
    """If this is set, SwiGLU first lowers the gate to it, and keeps the up projection within plus or minus it."""

    @property
    def format(self) -> ExpertFormat:
        return "int4" if self.multipliers is None else "nvfp4"

    @property
    def inputs(self) -> int:
        return self.words.shape[1] * TILE.value

    @property
    def tensors(self) -> tuple[torch.Tensor | None, ...]:
        """Return the kernels' arguments `words`, `scales` and `multipliers`."""
        return self.words, self.scales if self.multipliers is None else self.scales.view(torch.int8), self.multipliers

    @property
    def expert_bytes(self) -> int:
        return sum(each[0].nbytes for each in self.tensors if each is not None)


@triton.jit
def gain_of(multipliers: tl.tensor | None, expert: tl.tensor) -> tl.tensor:
    """Return the factor by which an expert's products must be multiplied."""
    return 1.0 if multipliers is None else tl.load(multipliers + expert) * _GAIN


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    if limit is not None:
        gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit)
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _unpack(ptx: tl.constexpr, words: tl.tensor, scales: tl.tensor) -> tl.tuple:
    """Run `ptx` on each word and the word of its two scales. Return the bits of eight BF16 values as int16."""
    return tl.inline_asm_elementwise(
        ptx,
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r",
        [words, scales],
        (tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16),
        is_pure=False,
        pack=1,
    )


@triton.jit
def _joined(values: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """Put each word's eight weights on three new axes.

    An index of 1 on those adds 8 to the output, 8 to the input and 1 to the input, in that order.
    """
    evens = tl.join(tl.join(values[0], values[4]), tl.join(values[2], values[6]))
    odds = tl.join(tl.join(values[1], values[5]), tl.join(values[3], values[7]))
    return tl.join(evens, odds).to(dtype, bitcast=True)


@triton.jit
def _decode_nvfp4(words: tl.tensor, scale_words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Dequantize `words` [n, 4] with `scale_words` [n, 2] to weights [n, 4, 2, 2, 2], as `_joined` orders them."""
    scales = tl.reshape(tl.join(scale_words << 4, scale_words >> 4), words.shape)
    if numerics.HAS_PTX and dtype == tl.bfloat16:
        values = _unpack(_NVFP4_TO_BF16, words, scales)
    else:
        values = ()
        for number in tl.static_range(8):
            code = words >> (number // 2 * 4 + number % 2 * 16)
            exact = ((code & 7) << 9 | (code & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
            scale = ((scales >> (number // 4 * 16) & 0xFF0) << 3).to(tl.int16).to(tl.float16, bitcast=True)
            values += ((exact * scale.to(tl.float32)).to(dtype),)
    return _joined(values, dtype)


@triton.jit
def load_int4_scales(
    scales: tl.tensor, tile: tl.tensor, column: tl.tensor, lane: tl.tensor, columns: tl.constexpr
) -> tl.tensor:
    """Return the 8 scales that a lane's four words need, of the 64 from `column` on, at this `tile` of inputs."""
    return tl.load(scales + (tile // (INT4_GROUP // TILE) * columns + column + lane // 4 * 8 + tl.arange(0, 8)))


@triton.jit
def _decode_int4(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Dequantize `words` [tiles x n, 4] with `scales` [n, 8] to weights [tiles, n, 4, 2, 2, 2], as `_joined` does."""
    words = tl.reshape(words, (words.shape[0] // scales.shape[0], scales.shape[0], 4))
    both = tl.split(tl.reshape(scales, (1, scales.shape[0], 4, 2)))
    if numerics.HAS_PTX and scales.dtype == tl.bfloat16:
        low, high = both[0].to(tl.int16, bitcast=True), both[1].to(tl.int16, bitcast=True)
        pairs = tl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", [low, high], tl.int32, True, pack=1)
        values = _unpack(_INT4_TO_BF16, words, pairs)
    else:
        values = ()
        for number in tl.static_range(8):
            code = words >> (number // 2 * 4 + number % 2 * 16) & 15
            values += (((code - 8).to(tl.float32) * both[number // 4].to(tl.float32)).to(scales.dtype),)
    return _joined(values, scales.dtype)


@triton.jit
def decode(words: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Dequantize `words` in the format that `scales` shows: NVFP4's are loaded as int32 words."""
    return _decode_nvfp4(words, scales, dtype) if scales.dtype == tl.int32 else _decode_int4(words, scales)
