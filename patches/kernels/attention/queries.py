"""These kernels prepare the queries of attention and of the indexer.

Latency dominates for a decode step's few tokens, so they get small programs and fewer launches. `nope` is the size of
the part of a query that RoPE does not rotate.
"""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import formats, numerics
from rigserve.patches.kernels.formats import IndexFormat, Rope
from rigserve.patches.kernels.numerics import LATENT, ROTATED

_FEW_TOKENS = 32
_ROWS, _SIDE = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def _prepare_queries(
    queries: tl.tensor,
    token_stride: int,
    head_stride: int,
    positions: tl.tensor,
    cos_sin: tl.tensor,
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
    """Apply RoPE to the first 64 values of each query. Given `weights`, also round the query for the indexer.

    Grid: (tokens, ceil(heads / block_heads)).

        queries      [tokens, heads, width], with strides `token_stride`, `head_stride` and 1
        positions    int64 [tokens]
        cos_sin      [positions, 64], or None to rotate nothing
        out          [tokens, heads, width], written; for the indexer, int8, or fp16 that holds e4m3 values
        weights      [tokens, heads], with rows `weights_stride` apart, or None
        weights_out  fp32 [tokens, heads], written as the weight times the query's scale times `factor`, or None
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * block_heads + tl.arange(0, block_heads)
    real = head < heads
    left, right = numerics.pair_offsets(width, interleaved)
    source = queries + token * token_stride + head[:, None] * head_stride
    first = tl.load(source + left, real[:, None], 0.0).to(tl.float32)
    second = tl.load(source + right, real[:, None], 0.0).to(tl.float32)
    if cos_sin is not None:
        first, second = numerics.rotate(first, second, cos_sin, tl.load(positions + token))
    if weights is not None:
        index_format: tl.constexpr = "int8" if out.dtype.element_ty == tl.int8 else "e4m3"
        scales = numerics.index_scale(tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1), index_format)
        first, second = tl.div_rn(first, scales[:, None]), tl.div_rn(second, scales[:, None])
        if index_format == "int8":
            first, second = numerics.round_to_integer(first), numerics.round_to_integer(second)
        else:
            first, second = numerics.round_to_e4m3(first), numerics.round_to_e4m3(second)
        weight = tl.load(weights + token * weights_stride + head, real).to(tl.float32)
        tl.store(weights_out + token * heads + head, weight * scales * factor, real)
    target = out + (token * heads + head[:, None]) * width
    tl.store(target + left, first, real[:, None])
    tl.store(target + right, second, real[:, None])


@triton.jit(do_not_specialize=["count"])
def _absorb_queries(
    queries: tl.tensor,
    weight: tl.tensor,
    head_stride: tl.constexpr,
    nope_stride: tl.constexpr,
    latent_stride: tl.constexpr,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    latent: tl.tensor,
    rotated: tl.tensor,
    count: int,
    nope: tl.constexpr,
    interleaved: tl.constexpr,
) -> None:
    """Multiply each query's first `nope` values by its head's weight, and apply RoPE to the other 64.

    Grid: (1 + 512 / 64, heads, ceil(count / 16)). A program takes 16 tokens of one head. On the first axis, program 0
    rotates, and each of the others computes 64 latent values.

        queries    [count, heads, nope + 64]
        weight     [heads, nope, 512], with strides `head_stride`, `nope_stride` and `latent_stride`
        positions  int64 [count]
        cos_sin    [positions, 64]
        latent     [count, heads, 512], written
        rotated    [count, heads, 64], written
    """
    head, token = tl.program_id(1), tl.program_id(2) * _ROWS + tl.arange(0, _ROWS)[:, None]
    vector, real = token * tl.num_programs(1) + head, token < count
    source = queries + vector * (nope + ROTATED)
    if tl.program_id(0) == 0:
        left, right = numerics.pair_offsets(ROTATED, interleaved)
        first = tl.load(source + nope + left, real, 0.0).to(tl.float32)
        second = tl.load(source + nope + right, real, 0.0).to(tl.float32)
        first, second = numerics.rotate(first, second, cos_sin, tl.load(positions + token, real, 0))
        tl.store(rotated + vector * ROTATED + left, first, real)
        tl.store(rotated + vector * ROTATED + right, second, real)
    else:
        dim, sums = (tl.program_id(0) - 1) * _SIDE + tl.arange(0, _SIDE), tl.zeros([_ROWS, _SIDE], tl.float32)
        columns = weight + head * head_stride + dim[None, :] * latent_stride
        loaded: tl.tuple = ()
        for start in tl.static_range(0, nope, _SIDE):  # Every load is under way before the first product.
            at = start + tl.arange(0, _SIDE)
            tile = tl.load(columns + at[:, None] * nope_stride, (at < nope)[:, None], 0.0)
            loaded += ((tl.load(source + at, real & (at < nope), 0.0), tile),)
        for index in tl.static_range(len(loaded)):
            sums = tl.dot(loaded[index][0], loaded[index][1], sums)
        tl.store(latent + vector * LATENT + dim, sums, real)


def absorb_queries(
    queries: torch.Tensor, weight: torch.Tensor, positions: torch.Tensor, rope: Rope
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the latent [tokens, heads, 512] and rotated [tokens, heads, 64] parts of each query.

    `queries` is [tokens, heads, nope + 64], and `weight` is [heads, nope, 512] with any strides. Up to 32 tokens take
    one launch of `_absorb_queries`, on a grid of (9, heads, ceil(tokens / 16)). More take `torch.bmm` and `_prepare`,
    and their latent is head-major in memory.
    """
    count, (heads, nope, width) = len(queries), weight.shape
    if count > _FEW_TOKENS:
        latent = torch.bmm(queries[..., :nope].transpose(0, 1), weight).transpose(0, 1)
        return latent, _prepare(queries[..., nope:], positions, rope, queries.dtype, (None, 0, None, 0.0))
    latent, rotated = (queries.new_empty(count, heads, size) for size in (width, formats.ROTATED))
    _absorb_queries[1 + width // _SIDE.value, heads, triton.cdiv(count, _ROWS.value)](
        *(queries.contiguous(), weight, *weight.stride(), positions, rope.cos_sin, latent, rotated),
        *(count, nope, rope.interleaved),
    )
    return latent, rotated


def index_queries(
    queries: torch.Tensor,
    weights: torch.Tensor,
    positions: torch.Tensor | None,
    rope: Rope | None,
    index_format: IndexFormat = "e4m3",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indexer's queries [tokens, heads, 128] and fp32 weights [tokens, heads], both contiguous.

    The inputs have those shapes, and a last stride of 1. `_prepare` chooses the grid, and `reference.index_queries`
    holds the contract.
    """
    scaled = weights.new_empty(weights.shape, dtype=torch.float32)
    factor = (formats.INDEX_DIM * queries.shape[1]) ** -0.5
    dtype = torch.int8 if index_format == "int8" else torch.float16
    return _prepare(queries, positions, rope, dtype, (weights, weights.stride(0), scaled, factor)), scaled


def _prepare(
    queries: torch.Tensor,
    positions: torch.Tensor | None,
    rope: Rope | None,
    dtype: torch.dtype,
    weighting: tuple[object, ...],
) -> torch.Tensor:
    """Launch `_prepare_queries` on `queries` [tokens, heads, width], and return a contiguous result of that shape.

    `weighting` holds the kernel's arguments from `weights` to `factor`. The grid is (tokens, ceil(heads / 4)) for up to
    32 tokens, and (tokens, 1) for more.
    """
    tokens, heads, width = queries.shape
    out = queries.new_empty(queries.shape, dtype=dtype)
    block_heads, warps = (4, 4) if tokens <= _FEW_TOKENS else (triton.next_power_of_2(heads), 8)
    _prepare_queries[tokens, triton.cdiv(heads, block_heads)](
        *(queries, queries.stride(0), queries.stride(1), positions, rope and rope.cos_sin, out, *weighting),
        *(heads, block_heads, width, rope is None or rope.interleaved),
        num_warps=warps,
    )
    return out
