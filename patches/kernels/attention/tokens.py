"""Each token's request and length, worked out on the card: with drafts in flight the host does not know them."""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels.formats import WHOLE, DcpRank, Tokens

_BLOCK = 256


@triton.jit(do_not_specialize=["request_count", "token_count", "rank"])
def _locate_tokens(
    starts: tl.tensor,
    seq_lens: tl.tensor,
    requests: tl.tensor,
    lengths: tl.tensor,
    request_count: int,
    token_count: int,
    rank: int,
    ranks: int,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0) * block + tl.arange(0, block)
    owner = tl.zeros([block], tl.int32)
    length = tl.zeros([block], tl.int32)
    for request in range(request_count):
        stop = tl.load(starts + request + 1)
        mine = (token >= tl.load(starts + request)) & (token < stop)
        owner = tl.where(mine, request, owner)
        length = tl.where(mine, tl.load(seq_lens + request) - stop + token + 1, length)
    tl.store(requests + token, owner, token < token_count)
    tl.store(lengths + token, tl.cdiv(tl.maximum(length - rank, 0), ranks), token < token_count)


def locate_tokens(starts: torch.Tensor, seq_lens: torch.Tensor, tokens: Tokens, share: DcpRank = WHOLE) -> None:
    count = len(tokens.lengths)
    grid = (triton.cdiv(count, _BLOCK),)
    _locate_tokens[grid](starts, seq_lens, tokens.requests, tokens.lengths, len(starts) - 1, count, *share, _BLOCK)
