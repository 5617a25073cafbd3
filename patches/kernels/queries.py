"""The query kernels: one program a token rotates all its heads."""

import torch
import triton
import triton.language as tl

from patches.kernels import formats, numerics
from patches.kernels.formats import Rope


@triton.jit
def _prepare_queries(
    queries: tl.tensor,
    token_stride: int,
    head_stride: int,
    positions: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    weights_stride: int,
    weights_out: tl.tensor,
    factor: float,
    heads: tl.constexpr,
    block_heads: tl.constexpr,
    width: tl.constexpr,
    interleaved: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, block_heads)
    real = head < heads
    left, right = numerics.pair_offsets(width, interleaved)
    source = queries + token * token_stride + head[:, None] * head_stride
    first = tl.load(source + left, real[:, None], 0.0).to(tl.float32)
    second = tl.load(source + right, real[:, None], 0.0).to(tl.float32)
    first, second = numerics.rotate(first, second, table, tl.load(positions + token))
    if weights is not None:
        scales = numerics.index_scale(tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1))
        first = numerics.round_to_e4m3(tl.div_rn(first, scales[:, None]))
        second = numerics.round_to_e4m3(tl.div_rn(second, scales[:, None]))
        weight = tl.load(weights + token * weights_stride + head, real).to(tl.float32)
        tl.store(weights_out + token * heads + head, weight * scales * factor, real)
    target = out + (token * heads + head[:, None]) * width
    tl.store(target + left, first, real[:, None])
    tl.store(target + right, second, real[:, None])


def rotate_queries(queries: torch.Tensor, positions: torch.Tensor, rope: Rope) -> torch.Tensor:
    return _launch(queries, positions, rope, queries.dtype, (None, 0, None, 0.0))


def index_queries(
    queries: torch.Tensor, weights: torch.Tensor, positions: torch.Tensor, rope: Rope
) -> tuple[torch.Tensor, torch.Tensor]:
    scaled = weights.new_empty(weights.shape, dtype=torch.float32)
    factor = (formats.INDEX_DIM * queries.shape[1]) ** -0.5
    return _launch(queries, positions, rope, torch.float16, (weights, weights.stride(0), scaled, factor)), scaled


def _launch(
    queries: torch.Tensor, positions: torch.Tensor, rope: Rope, dtype: torch.dtype, weighting: tuple[object, ...]
) -> torch.Tensor:
    tokens, heads, width = queries.shape
    out = queries.new_empty(queries.shape, dtype=dtype)
    _prepare_queries[(tokens,)](
        *(queries, queries.stride(0), queries.stride(1), positions, rope.table, out, *weighting),
        *(heads, triton.next_power_of_2(heads), width, rope.interleaved),
        num_warps=8,
    )
    return out
