"""Define the layout of the KV cache, and the small tuples that the kernels take as arguments.

The KV cache has two parts, the latent cache and the index cache. A *page* is one of vLLM's blocks of 64 tokens.

The latent cache is [pages, 64, row]. A `bf16` row is 576 values: the latent, then the rotated part of the key.
An `int8` or `fp8` row is 656 bytes:

    0-511    the latent, in four tiles of 128 values
    512-527  one fp32 scale for each tile
    528-655  the rotated part, in BF16

An `fp8` row is vLLM's `fp8_ds_mla` row. An `int8` scale is the tile's largest magnitude over 127, rounded up to a
BF16 value so that the reader can apply it to two values in one instruction.

An `nvfp4` row is vLLM's `nvfp4_ds_mla` row, of 352 bytes:

    0-255    the latent as E2M1 values, the even one in the low half of each byte
    256-319  the rotated part, in e4m3 with no scale
    320-351  one e4m3 scale for each 16 latent values. Scale s is byte 8 x (s mod 4) + s / 4.

The index cache is [pages, 64, 132] bytes: a page holds 64 keys of 128 values, then their 64 fp32 scales. `e4m3` keys
are vLLM's. An `int8` key's scale is its largest magnitude over 127. The indexer's queries are rounded as its keys are.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from rigserve.placement.plan import BLOCK_TOKENS

PAGE = BLOCK_TOKENS
LATENT = 512
ROTATED = 64
TILE = 128
TILES = LATENT // TILE
SCALES_AT = LATENT
ROTATED_AT = SCALES_AT + 4 * TILES
ROW_BYTES = ROTATED_AT + 2 * ROTATED
FP4_GROUP = 16
FP4_ROTATED_AT = LATENT // 2
FP4_SCALES_AT = FP4_ROTATED_AT + ROTATED
FP4_ROW_BYTES = FP4_SCALES_AT + LATENT // FP4_GROUP
INDEX_DIM = 128
INDEX_ROW_BYTES = INDEX_DIM + 4
IndexFormat = Literal["e4m3", "int8"]
POOL = 4
"""GLM-5.3-Flash's indexer has one key for this many tokens."""
STREAMS, POST_GAIN = 4, 2.0
"""That model has this many residual streams, and each takes up to this multiple of a block's output."""
BLOCK_PAIRS = 8
"""In a decode step, up to this many tokens share one read of an expert's weights."""

E4M3_MAX = 448.0
# vLLM puts these floors on a latent tile's scale and on an index vector's largest magnitude. Using the same ones
# keeps our e4m3 bytes equal to its own.
FP8_SCALE_FLOOR = 1e-4
INDEX_PEAK_FLOOR = 1e-4
INT8_SCALE_FLOOR = 1e-30
E2M1_MAX = 6.0
E4M3_SMALLEST = 2.0**-9

LOWEST = -1e38
"""This stands for minus infinity where the difference of two such values must not be NaN."""
NO_OFFER = -(2**63)
"""This marks an empty entry among DCP's offers, and orders below every real one. See `attention.dcp`."""


class Norm(NamedTuple):
    """These are the parameters of an RMS norm, or of a layer norm if there is a bias."""

    weight: torch.Tensor
    eps: float
    bias: torch.Tensor | None = None


class Rope(NamedTuple):
    """These are the parameters of a rotary position embedding (RoPE)."""

    cos_sin: torch.Tensor
    """[positions, 64]: 32 cosines, then 32 sines."""
    interleaved: bool = True
    """If true, the two values that rotate together are neighbours. If false, they lie 32 apart."""


class Router(NamedTuple):
    """These are the parameters of a router that scores experts with a sigmoid, and has a single group of them."""

    weight: torch.Tensor
    """[experts, hidden], in the activations' dtype."""
    bias: torch.Tensor
    """fp32 [experts]. It is added to the scores to choose the experts, but not to weight them."""
    top_k: int
    scale: float
    """A token's weights sum to this."""


class Routing(NamedTuple):
    """These are the inputs of a layer's experts, and the residual stream."""

    normed: torch.Tensor
    residual: torch.Tensor
    topk_weights: torch.Tensor
    """fp32 [tokens, top-k]. Padding has 0."""
    topk_ids: torch.Tensor
    """int32 [tokens, top-k], best first. Padding has -1."""
    pairs: torch.Tensor | None
    """int32 [experts, 8]: where each token has this expert in the flattened `topk_ids`, or -1. None beyond 8 tokens."""


class Mixer(NamedTuple):
    """These parameters compute, from the residual streams, how they are mixed around one block."""

    weight: torch.Tensor
    """fp32 [24, 4 x hidden]: 4 rows for the block's input, 4 for `Mix.post` and 16 for `Mix.comb`."""
    scales: torch.Tensor
    """fp32 [3], one for each of those parts."""
    bases: torch.Tensor
    """fp32 [24]."""
    eps: float
    rounds: int
    """Sinkhorn's algorithm runs this many rounds."""


class Mix(NamedTuple):
    """These weights spread a block's output over the residual streams."""

    post: torch.Tensor
    """fp32 [tokens, 4]: each stream's share of the output."""
    comb: torch.Tensor
    """fp32 [tokens, 4, 4]: the share of each old stream in each new one."""


class Ring(NamedTuple):
    """Each request has a ring with the raw index keys and gate scores of its latest tokens."""

    rows: torch.Tensor
    """[rings, 2, rows, 128]. Position p is in row p % rows, and the number of rows is a multiple of POOL."""
    slots: torch.Tensor
    """int64 [at least tokens]: ring x rows + row, or negative for a token to skip."""


class StateParts(NamedTuple):
    """This lists the parts of the KV cache in which a stage keeps one request's recurrent states."""

    cache: torch.Tensor
    """int32 [words]: all of the KV cache."""
    table: torch.Tensor
    """int64 [parts, 6]: which of the request's blocks holds the part, the slot that this block is, the part's start in
    block 0, the distance between blocks, its size, and its start in a snapshot. The last four count words."""
    largest: int
    slots: int
    """A request has this many slots: one for the state after each token of a decode step."""

    @classmethod
    def of(cls, cache: torch.Tensor, rows: Sequence[Sequence[int]], slots: int) -> "StateParts":
        assert not any(words % 4 for row in rows for words in row[2:]), "the kernel copies 16 aligned bytes at a time"
        return cls(cache, torch.tensor(rows, device=cache.device), max(row[4] for row in rows), slots)


class Tokens(NamedTuple):
    """These tensors tell each token of a batch where its keys are."""

    requests: torch.Tensor
    """int32 [tokens]: the token's row of `pages`."""
    lengths: torch.Tensor
    """int32 [tokens]: how many of this rank's keys it may see, its own included. Padding has 0."""
    pages: torch.Tensor
    """int32 [requests, width]: vLLM's block table."""


class DcpRank(NamedTuple):
    """This is a rank's place in its decode context parallelism (DCP) group.

    A request's key p is held by rank p % `ranks`, where it is local key p // `ranks`.
    """

    rank: int
    ranks: int


NO_DCP = DcpRank(0, 1)


class Span(NamedTuple):
    """A span is a run of consecutive tokens that the indexer scores in one launch."""

    start: int
    stop: int
    group: int
    """Counted from `start`, each run of this many tokens belongs to one request and shares one read of its keys."""
    keys: int
    """No token in the span sees more keys than this."""
