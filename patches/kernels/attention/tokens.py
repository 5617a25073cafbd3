"""Find each token's request and length on the card, because with draft tokens in flight the host does not know them."""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels.formats import NO_DCP, DcpRank, Tokens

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
    """Write each token's request, and how many of this rank's keys it sees. Padding gets 0 for both.

    Grid: (ceil(token_count / block),).

        starts             int32 [request_count + 1], where each request's tokens begin in the batch
        seq_lens           int32 [request_count], each request's length with this step's tokens
        requests, lengths  int32 [token_count], written
    """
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


def locate_tokens(starts: torch.Tensor, seq_lens: torch.Tensor, tokens: Tokens, dcp: DcpRank = NO_DCP) -> None:
    """Fill `tokens.requests` and `tokens.lengths` from int32 `starts` [requests + 1] and `seq_lens` [requests].

    All are contiguous. The grid is (ceil(tokens / 256),). `reference.locate_tokens` holds the contract.
    """
    count = len(tokens.lengths)
    grid = (triton.cdiv(count, _BLOCK),)
    _locate_tokens[grid](starts, seq_lens, tokens.requests, tokens.lengths, len(starts) - 1, count, *dcp, _BLOCK)
