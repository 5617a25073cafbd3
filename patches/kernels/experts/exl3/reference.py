"""Define in plain PyTorch what EXL3 weights stand for. The CPU engine runs this.

A weight [inputs, outputs] is diag(suh) H T H diag(svh), where H is an orthonormal Hadamard matrix on each block of
128. T is stored in tiles of 16 x 16. A tile is a circular string of 256 x bits bits, in 32-bit words with the highest
bit first. Its value number p comes from the 16 bits that end at bit (p + 1) x bits: multiply them by MULTIPLIER, keep
the bits of KEPT, flip those of FLIPPED, and add the word's two halves as fp16 numbers. This is the `mcg` codebook.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from rigserve.placement.models.exl3 import BLOCK, MULTIPLIER, TILE

KEPT, FLIPPED = 0x8FFF8FFF, 0x3B603B60
GATE, UP, DOWN = range(3)


class Experts(NamedTuple):
    """These tensors hold one rank's slice of one layer. Vectors that all experts share have a stride of zero."""

    words: Tensor
    """int32: every trellis, end to end."""
    starts: Tensor
    """int64 [experts, 3]: where the gate, up and down projections' trellises begin in `words`."""
    bits: Tensor
    """int32 [experts, 3]: each trellis's bits per weight."""
    first: Tensor
    """fp16 [experts, 2, hidden]: the gate and up projections' `suh`."""
    middle: Tensor
    """fp16 [experts, 3, width]: the gate and up projections' `svh`, then the down projection's `suh`."""
    last: Tensor
    """fp16 [experts, hidden]: the down projection's `svh`."""

    @classmethod
    def pack(cls, trellises: Sequence[Tensor], first: Tensor, middle: Tensor, last: Tensor) -> Self:
        """Copy `trellises`, from any device, into one buffer on the device of `middle`.

        They are ordered by expert, then gate, up and down. If the experts share `first` and `last`, pass one expert's.
        """
        count, starts = len(middle), [0, *accumulate(trellis.numel() // 2 for trellis in trellises)]
        words = middle.new_empty(starts.pop(), dtype=torch.int32)
        for start, trellis in zip(starts, trellises, strict=True):
            words[start : start + trellis.numel() // 2].view(torch.int16).copy_(trellis.flatten())
        bits = [trellis.shape[-1] // TILE for trellis in trellises]
        tables = words.new_tensor(starts, dtype=torch.int64).view(count, 3), words.new_tensor(bits).view(count, 3)
        return cls(words, *tables, first.expand(count, 2, -1), middle, last.expand(count, -1))

    def weight(self, expert: int, projection: int) -> Tensor:
        """Return one projection's fp32 weight [inputs, outputs]."""
        vectors = (self.middle[expert, DOWN], self.last[expert])
        if projection != DOWN:
            vectors = (self.first[expert, projection], self.middle[expert, projection])
        shape = (*(len(vector) // TILE for vector in vectors), TILE * int(self.bits[expert, projection]))
        start = int(self.starts[expert, projection])
        return reconstruct(self.words[start:].view(torch.int16)[: torch.Size(shape).numel()].view(shape), *vectors)


def decode_trellis(trellis: Tensor) -> Tensor:
    """Return T [inputs, outputs] in fp16, from an int16 `trellis` [inputs / 16, outputs / 16, 16 x bits]."""
    words = trellis.view(torch.int32).long() & 0xFFFFFFFF
    last_bit = torch.arange(1, 257, device=trellis.device) * (trellis.shape[-1] // TILE) - 1
    word = last_bit // 32
    windows = (words[..., word - 1] << 32 | words[..., word]) >> (31 - last_bit % 32) & 0xFFFF
    halves = (windows * MULTIPLIER & KEPT ^ FLIPPED).int().view(torch.float16)
    # From the highest, the bits of p are an output's lowest three, an input's middle two, and then the output's
    # highest, the input's highest and the input's lowest: the order in which a tensor core's lanes hold them.
    values = (halves[..., ::2] + halves[..., 1::2]).unflatten(-1, (8, 4, 2, 2, 2))
    return values.permute(0, 5, 3, 6, 1, 4, 2).reshape(TILE * len(trellis), -1)


def hadamard(rows: Tensor) -> Tensor:
    matrix = reduce(torch.kron, [rows.new_tensor([[1, 1], [1, -1]])] * (BLOCK.bit_length() - 1)) / BLOCK**0.5
    return (rows.unflatten(-1, (-1, BLOCK)) @ matrix).flatten(-2)


def reconstruct(trellis: Tensor, suh: Tensor, svh: Tensor) -> Tensor:
    """Return the fp32 weight [inputs, outputs]."""
    return hadamard(hadamard(decode_trellis(trellis).float()).T).T * suh[:, None] * svh


def run_experts(tokens: Tensor, topk_weights: Tensor, topk_ids: Tensor, experts: Experts) -> Tensor:
    """Sum each token's SwiGLU experts `topk_ids` [tokens, k], weighted by `topk_weights`. Skip negative ids."""
    total = torch.zeros_like(tokens, dtype=torch.float32)
    for expert in topk_ids[topk_ids >= 0].unique().tolist():
        rows, places = (topk_ids == expert).nonzero(as_tuple=True)
        gate, up = (tokens[rows].float() @ experts.weight(expert, projection) for projection in (GATE, UP))
        down = (functional.silu(gate) * up) @ experts.weight(expert, DOWN)
        total.index_add_(0, rows, down * topk_weights[rows, places, None])
    return total.to(tokens.dtype)
