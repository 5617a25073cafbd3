"""Run an INT8 shared expert in extra programs of the routed experts' launches.

Alone, each of its two products is too small to reach the card's bandwidth. `projection` describes the weights' layout.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import epilogue, projection

ROWS, OUTPUTS = tl.constexpr(8), tl.constexpr(16)
"""A program takes this many tokens and outputs. It then reads fewer bytes than a routed expert's, and ends sooner."""
_GROUP = tl.constexpr(projection.GROUP)


class Int8Weight(NamedTuple):
    """This is the fused gate and up projection, or the down projection, in Marlin's layout."""

    words: torch.Tensor
    scales: torch.Tensor


SharedWeights = tuple[Int8Weight, Int8Weight]


class SharedProduct(NamedTuple):
    """These are the tensors of one of the shared expert's products."""

    inputs: torch.Tensor
    """[tokens, width], with rows as far apart as those of the routed experts' inputs."""
    weight: Int8Weight
    out: torch.Tensor
    """[tokens, outputs], contiguous."""


@triton.jit
def multiply_shared(
    product: SharedProduct,
    input_stride: int,
    count: int,
    program: tl.tensor,
    width: tl.constexpr,
    outputs: tl.constexpr,
    projections: tl.constexpr,
    warps: tl.constexpr,
) -> None:
    """Write one block of tokens and outputs of `product`. With two `projections`, the result is their SwiGLU.

    `program` counts through the blocks of outputs, and then through the blocks of tokens.
    """
    blocks: tl.constexpr = outputs // OUTPUTS
    first_row, block = program // blocks * ROWS, program % blocks
    tensors = (product.inputs, input_stride, product.weight.words, product.weight.scales)
    sizes = (first_row, count, width // _GROUP, projections * outputs)
    total = projection.multiply_block(*tensors, block, *sizes, ROWS, OUTPUTS // 8, warps)
    if projections == 2:
        up = projection.multiply_block(*tensors, blocks + block, *sizes, ROWS, OUTPUTS // 8, warps)
        total = total * tl.sigmoid(total) * up
    epilogue.store_block(product.out, total, block, first_row, count, outputs)
