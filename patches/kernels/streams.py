"""Mix four residual streams around a block, as manifold-constrained hyper-connections (mHC) do.

After a block, its output is spread over the streams. Before the next block, the streams give its input and the weights
of that spreading. vLLM does both with TileLang, which needs nvcc.
"""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels import formats, numerics
from rigserve.patches.kernels.formats import Mix, Mixer, Norm

_STREAMS, _POST_GAIN = tl.constexpr(formats.STREAMS), tl.constexpr(formats.POST_GAIN)
_MIXES = tl.constexpr(formats.STREAMS * (formats.STREAMS + 2))
_ROWS, _SLICE, _PADDED = tl.constexpr(16), tl.constexpr(64), tl.constexpr(32)


@triton.jit(do_not_specialize=["count"])
def _spread(
    output: tl.tensor,
    streams: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    new_streams: tl.tensor,
    weight: tl.tensor,
    products: tl.tensor,
    count: int,
    width: tl.constexpr,
) -> None:
    """Spread `output` over the streams, and multiply one slice of the result by the next mixer's weight.

    Grid: (ceil(count / 16), width / 64). Either step is left out if its tensors are None.

        output                [count, width]
        streams, new_streams  [count, 4, width]; the second is written
        post, comb            fp32 [count, 4] and [count, 4, 4]
        weight                fp32 [24, 4 x width]
        products              fp32 [count, width / 64, 32], written: 24 products, then the sum of squares
    """
    token = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    real, at, mix = token < count, tl.program_id(1) * _SLICE + tl.arange(0, _SLICE), tl.arange(0, _PADDED)
    old: tl.tuple = ()
    for stream in tl.static_range(_STREAMS):
        old += (tl.load(streams + (token * _STREAMS + stream) * width + at, real, 0.0).to(tl.float32),)
    sums, squares = tl.zeros([_ROWS, _PADDED], tl.float32), tl.zeros([_ROWS, _SLICE], tl.float32)
    for stream in tl.static_range(_STREAMS):
        values = old[stream]
        if output is not None:
            values = tl.load(output + token * width + at, real, 0.0).to(tl.float32)
            values *= tl.load(post + token * _STREAMS + stream, real, 0.0)
            for source in tl.static_range(_STREAMS):
                values += old[source] * tl.load(comb + (token * _STREAMS + source) * _STREAMS + stream, real, 0.0)
            values = numerics.opaque(values.to(streams.dtype.element_ty))
            tl.store(new_streams + (token * _STREAMS + stream) * width + at, values, real)
            values = values.to(tl.float32)
        if weight is not None:
            weights = tl.load(weight + (mix * _STREAMS + stream) * width + at[:, None], mix < _MIXES, 0.0)
            sums, squares = tl.dot(values, weights, sums), squares + values * values
    if weight is not None:
        sums = tl.where(mix == _MIXES, tl.sum(squares, 1, keep_dims=True), sums)
        tl.store(products + (token * tl.num_programs(1) + tl.program_id(1)) * _PADDED + mix, sums, real)


@triton.jit
def _gather(
    streams: tl.tensor,
    products: tl.tensor,
    scales: tl.tensor,
    bases: tl.tensor,
    eps: float,
    rounds: int,
    gain: tl.tensor,
    norm_eps: float,
    normed: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    width: tl.constexpr,
) -> None:
    """Give one token's input to the block, or the weights that will spread the block's output.

    Grid: (tokens, 2). On the second axis, program 0 writes `normed`. The other tensors are those of `_spread`.

        scales, bases  fp32 [3] and [24]
        gain           [width], the norm's weight
        normed         [tokens, width], written
    """
    parts: tl.constexpr = width // _SLICE
    token, part, stream = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(parts)), tl.arange(0, 4)
    rows, real = products + (token * parts + part) * _PADDED, part < parts
    inv_rms = tl.rsqrt(tl.sum(tl.load(rows + _MIXES, real, 0.0)) / (_STREAMS * width) + norm_eps)
    first = _STREAMS * tl.program_id(1) + stream
    logits = tl.sum(tl.load(rows[:, None] + first, real[:, None], 0.0), 0) * inv_rms
    shares = tl.sigmoid(logits * tl.load(scales + tl.program_id(1)) + tl.load(bases + first))
    if tl.program_id(1) == 0:
        at = tl.arange(0, triton.next_power_of_2(width))
        values = tl.load(streams + (token * _STREAMS + stream[:, None]) * width + at, at < width, 0.0).to(tl.float32)
        mixed = tl.sum(values * (shares + eps)[:, None], 0)
        mixed *= tl.rsqrt(tl.sum(mixed * mixed) / width + norm_eps)
        tl.store(normed + token * width + at, mixed * tl.load(gain + at, at < width, 0.0).to(tl.float32), at < width)
    else:
        tl.store(post + token * _STREAMS + stream, shares * _POST_GAIN)
        cell = stream[:, None] * _STREAMS + stream
        cells = tl.sum(tl.load(rows[:, None, None] + 2 * _STREAMS + cell, real[:, None, None], 0.0), 0) * inv_rms
        cells = cells * tl.load(scales + 2) + tl.load(bases + 2 * _STREAMS + cell)
        cells = tl.exp(cells - tl.max(cells, 1, keep_dims=True))
        cells = cells / tl.sum(cells, 1, keep_dims=True) + eps
        cells /= tl.sum(cells, 0, keep_dims=True) + eps
        for _ in range(rounds - 1):
            cells /= tl.sum(cells, 1, keep_dims=True) + eps
            cells /= tl.sum(cells, 0, keep_dims=True) + eps
        tl.store(comb + token * _STREAMS * _STREAMS + cell, cells)


def _launch_spread(
    output: torch.Tensor | None, mix: Mix | None, streams: torch.Tensor, weight: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the new streams, and the products with `weight`."""
    count, _, width = streams.shape
    new_streams = streams if output is None else torch.empty_like(streams)
    products = streams.new_empty(count, width // _SLICE.value, _PADDED.value, dtype=torch.float32)
    _spread[triton.cdiv(count, _ROWS.value), width // _SLICE.value](
        output, streams, *(mix or (None, None)), new_streams, weight, products, count, width
    )
    return new_streams, products


def spread_output(output: torch.Tensor, streams: torch.Tensor, mix: Mix) -> torch.Tensor:
    """All tensors must be contiguous, and the width a multiple of 64. `reference_flash` holds the contract."""
    return _launch_spread(output, mix, streams, None)[0]


def mix_streams(
    output: torch.Tensor | None, streams: torch.Tensor, mix: Mix | None, mixer: Mixer, norm: Norm
) -> tuple[torch.Tensor, Mix, torch.Tensor]:
    """Launch `_spread` and `_gather`, on what `spread_output` takes. `reference_flash` holds the contract."""
    streams, products = _launch_spread(output, mix, streams, mixer.weight)
    count, each, width = streams.shape
    normed, new_mix = streams.new_empty(count, width), Mix(*(products.new_empty(count, *[each] * n) for n in (1, 2)))
    _gather[count, 2](streams, products, *mixer[1:], *norm[:2], normed, *new_mix, width)
    return streams, new_mix, normed
