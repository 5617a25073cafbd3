"""Test the DCP kernels: ranks that each hold a part of the keys must compute what one rank would."""

import pytest
import torch

from rigserve.patches.kernels import portable, reference
from rigserve.patches.kernels.formats import PAGE, DcpRank, Tokens
from tests.patches.batches import ON_GPU, TOLERANCE, attention_queries, error, latent_cache, ragged, selection

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("seeded_device")]
both = pytest.mark.parametrize("kernels", [portable, reference], ids=["portable", "reference"])
TOP_K, HEADS = (2048, 64) if ON_GPU else (48, 4)
SEQ_LENS = [5 * TOP_K + 3, 2, TOP_K + 1, TOP_K - 5]
QUERIES = [3, 2, 2, 1]


def located(kernels, dcp, pages=None):
    tokens = Tokens(*torch.empty(2, sum(QUERIES) + 1, dtype=torch.int32), pages)
    kernels.locate_tokens(torch.tensor([0, *QUERIES]).cumsum(0).int(), torch.tensor(SEQ_LENS).int(), tokens, dcp)
    return tokens


@both
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_ranks_offers_hold_the_best_keys_with_ties_to_the_earlier(kernels, ranks):
    lengths = located(reference, DcpRank(0, 1)).lengths
    logits = torch.randn(len(lengths), max(SEQ_LENS))
    logits[0] = logits[0].round()
    want, got = torch.full((2, len(lengths), TOP_K), 7, dtype=torch.int32)
    reference.select_keys(logits, lengths, want)
    logits[lengths <= TOP_K] = -torch.nan  # Such rows' logits are never computed.
    offers = torch.empty(ranks, len(lengths), TOP_K, dtype=torch.int64)
    for rank in range(ranks):
        own, held = logits[:, rank::ranks].contiguous(), located(kernels, DcpRank(rank, ranks)).lengths
        assert held.tolist() == [len(range(rank, length, ranks)) for length in lengths.tolist()]
        reference.select_keys(own.nan_to_num(), held, got)
        kernels.offer_keys(own, got, DcpRank(rank, ranks), offers[rank])
    kernels.choose_keys(offers, got)
    assert torch.equal(got.sort().values, want.sort().values)
    assert torch.equal(got < 0, want < 0)


@both
@pytest.mark.parametrize("kv_cache", ["int8", "nvfp4"])
def test_merging_four_ranks_partial_attention_equals_the_unsplit_result(kernels, kv_cache):
    tokens, pages = ragged(QUERIES, SEQ_LENS, padding=1)
    cache, selected = latent_cache(pages, kv_cache), selection(tokens, TOP_K)
    queries, parts = attention_queries(len(selected), HEADS), []
    want, want_sums = reference.sparse_attention(*queries, cache, selected, tokens, 0.1, kv_cache)
    for rank in range(4):
        held = cache[tokens.pages.long()].flatten(1, 2)[:, rank::4]
        held = torch.nn.functional.pad(held, (0, 0, 0, -held.shape[1] % PAGE)).unflatten(1, (-1, PAGE))
        own = located(kernels, DcpRank(rank, 4), torch.arange(held.shape[:2].numel()).int().view(len(held), -1))
        picks, counts = kernels.own_keys(selected, DcpRank(rank, 4))
        parts.append(kernels.sparse_attention(*queries, held.flatten(0, 1), picks, own, 0.1, kv_cache, counts))
    got, sums = kernels.merge_attention(
        *(torch.stack(each).flatten(1, 2).transpose(0, 1) for each in zip(*parts, strict=True))
    )
    assert error(got.view(want.shape), want) < TOLERANCE
    assert error(sums.view(want_sums.shape)[:-1], want_sums[:-1]) < TOLERANCE
    assert not got[-HEADS:].any()
