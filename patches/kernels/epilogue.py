"""These device functions end a product whose inputs were divided among a program's warps."""

import triton
import triton.language as tl


@triton.jit
def sum_over_warps(sums: tl.tensor) -> tl.tensor:
    """Sum `sums` [warps, outputs, rows] over its first axis, in a fixed order.

    For `tl.sum`, Triton 3.8 gives every warp the whole result, with up to 35 barriers. A split needs its axis within
    each thread, so this moves the values through shared memory once, and leaves each thread a part of the result.
    """
    values = tl.reshape(tl.permute(sums, (1, 2, 0)), (sums.shape[1] * sums.shape[2], sums.shape[0]))
    for _ in tl.static_range(sums.shape[0].value.bit_length() - 1):
        first, second = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        values = first + second
    return tl.reshape(values, sums.shape[1:])


@triton.jit
def store_block(
    out: tl.tensor, sums: tl.tensor, block: tl.tensor, first_row: tl.tensor, count: int, outputs: int
) -> None:
    """Store one block of an INT8 projection's outputs in `out` [count, outputs].

    `sums` is [rows, 8, n]. A block has n neighbouring outputs in each eighth of one of Marlin's tiles of 64.
    """
    blocks: tl.constexpr = 8 // sums.shape[2]
    row = first_row + tl.arange(0, sums.shape[0])[:, None, None]
    first = block // blocks * 64 + block % blocks * sums.shape[2]
    tl.store(
        out + row * outputs + first + tl.arange(0, 8)[:, None] * 8 + tl.arange(0, sums.shape[2]), sums, row < count
    )
