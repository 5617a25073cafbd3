"""Test the kernels that GLM-5.3-Flash needs against their references."""

import pytest
import torch

from rigserve.patches.kernels import portable, portable_flash, reference, reference_flash
from rigserve.patches.kernels.attention.sparse import Tiling
from rigserve.patches.kernels.formats import PAGE, Mix, Mixer, Norm, Ring, StateParts, Tokens
from tests.patches.batches import DTYPE, ON_GPU, TOLERANCE, attention_queries, error, ragged, selection

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("seeded_device")]
RING, BLOCK = 8, 192


def pooled(kernels, steps, keys, gates, pooling):
    """Return the decoded index cache after `steps`, each of which gives every request's start and end.

    A step's tokens beyond the next step's start are rejected drafts, and so get other keys.
    """
    cache, rings = torch.zeros(4, PAGE, 132, dtype=torch.uint8), torch.full((3, 2, 2, RING, 128), torch.nan).to(DTYPE)
    for step, following in zip(steps, [*steps[1:], [(999, 0)] * 2], strict=True):
        places = [(request, at) for request, (start, end) in enumerate(step) for at in range(start, end)]
        request, at = torch.tensor([*places, (0, -1)]).T  # The last token is padding.
        wrong = (at >= torch.tensor(following)[request, 0])[:, None]
        tokens = Tokens(request.int(), (at + 1).int(), torch.tensor([[3, 0], [1, 2]]).int())
        ring = Ring(rings[:, 1], (2 - request) * RING + at % RING)
        raw = torch.cat([keys[request, at] * (1 - 2 * wrong.to(DTYPE)), keys[request, at]], 1)[:, :128]
        kernels.write_pooled_keys(raw, gates[request, at], *pooling, ring, cache, tokens)
    values, scales = reference.index_cache_views(cache)
    return values.view(torch.float8_e4m3fn).float() * scales[..., None]


@pytest.mark.parametrize("size", [1e-2, 1e15])
def test_pools_are_the_same_however_steps_and_rejected_drafts_divide_them(size):
    keys, gates = (torch.randn(2, 300, 128) * size).to(DTYPE), (torch.randn(2, 300, 128) * 3).to(DTYPE)
    inputs = (keys, gates, (torch.randn(4, 128), Norm(torch.rand(128), 1e-6, torch.randn(128) / 4)))
    first = 0 if ON_GPU else 240  # The interpreter skips to near the end of the first page.
    divided = [[(first, 251), (0, 1)], [(251, 256), (1, 6)], [(252, 257), (3, 8)], [(255, 265), (4, 18)]]
    want = pooled(reference_flash, [[(first, 265), (0, 18)]], *inputs)
    assert want.any(-1).sum(1).tolist() == [2, 4, 0, 64 - first // 4]
    assert torch.equal(pooled(reference_flash, divided, *inputs), want)
    assert error(pooled(portable_flash, divided, *inputs), want) < 3e-3  # A value near a tie may round the other way.


def test_chosen_pools_and_the_open_one_become_positions():
    pools, lengths = (
        torch.tensor([[-1, 9], [0, -1], [1, 0], [7, 2], [5, 5]]).int(),
        torch.tensor([3, 6, 8, 43, 0]).int(),
    )
    rows = [[0, 1, 2], [0, 1, 2, 3, 4, 5], [4, 5, 6, 7, 0, 1, 2, 3], [28, 29, 30, 31, 8, 9, 10, 11, 40, 41, 42], []]
    for kernels in (portable_flash, reference_flash):
        buffer = torch.full((5, 16), 99).int()
        kernels.expand_pools(pools, lengths, buffer[:, :12])
        assert buffer.tolist() == [[*row, *[-1] * (12 - len(row)), 99, 99, 99, 99] for row in rows]


@pytest.mark.parametrize("size", [1.0, 1e-15, 1e15])
def test_latents_without_a_rotary_part_are_written_to_large_blocks_and_attended_to(size):
    tokens = ragged([2, 1], [500, 40], padding=1)[0]._replace(pages=torch.tensor([[2, 0, 3], [1, 0, 0]]).int())
    projected, slots = (
        torch.randn(4, 96 + 512).to(DTYPE),
        torch.tensor([3 * BLOCK + 114, 3 * BLOCK + 115, BLOCK + 39, -1]),
    )
    norms = (Norm(torch.rand(96).to(DTYPE), 1e-5), Norm((torch.rand(512) * size).to(DTYPE), 1e-5))
    blocks, selected = (torch.randn(4, 2, BLOCK, 512) * size).to(DTYPE), selection(tokens, 100)
    selected[:2, 0], latent, results = 498, attention_queries(4, 4, 1 / size)[0], []
    for kernels, tiling in ((portable, (None, Tiling(16, 32, 2, 4))), (reference, ())):
        cache = blocks.clone()[:, 1]  # Other layers' rows lie between a layer's blocks.
        queries = kernels.write_latents(projected, slots, *norms, None, cache, slots, "bf16")
        attended, _ = kernels.sparse_attention(latent, None, cache, selected, tokens, 0.1, "bf16", *tiling)
        results.append((queries, cache[3, 114:116], attended))
    assert max(map(error, *results)) < TOLERANCE


def test_index_queries_need_no_rotary_part():
    queries, weights = torch.randn(3, 32, 128).to(DTYPE), torch.randn(3, 32)
    got, want = (kernels.index_queries(queries, weights, None, None) for kernels in (portable, reference))
    assert max(map(error, got, want)) < TOLERANCE


@pytest.mark.parametrize(("count", "size"), [(1, 1e15), (3, 1e-15), (18, 1.0)])
def test_residual_streams_are_mixed_as_the_reference_does(count, size):
    width = 4096 if ON_GPU else 192
    output, streams = (torch.randn(count, width) * size).to(DTYPE), (torch.randn(count, 4, width) * size).to(DTYPE)
    mix, norm = Mix(torch.rand(count, 4), torch.rand(count, 4, 4)), Norm(torch.rand(width).to(DTYPE), 1e-5 * size**2)
    mixer = Mixer(torch.randn(24, 4 * width) / width**0.5, torch.rand(3) + 0.5, torch.randn(24), 1e-6, 20)

    def run(kernels):
        _, first_mix, first = kernels.mix_streams(None, streams, None, mixer, norm)
        mixed, next_mix, normed = kernels.mix_streams(output, streams, mix, mixer, norm)
        return *first_mix, first, mixed, *next_mix, normed, kernels.spread_output(output, streams, mix)

    assert max(map(error, run(portable_flash), run(reference_flash))) < TOLERANCE
    assert not ON_GPU or all(map(torch.equal, run(portable_flash), run(portable_flash)))


@pytest.mark.parametrize("kept", [1, 2, 3, 4])
def test_a_snapshot_brings_back_only_the_first_slot_and_the_last_kept_tokens(kept):
    """Each of 3 slots has a state of more than one program's words, and the first also has a window."""
    stride, state, window, blocks = 4200, 4100, 24, torch.tensor([4, 1, 2]).int()
    rows = [
        (0, 0, 8, stride, window, 0),
        *((slot, slot, 40, stride, state, window + slot * state) for slot in range(3)),
    ]
    before, after = torch.randint(2**31 - 1, (2, 6, stride)).int()
    want = after.clone()
    if kept <= 3:
        want[4, 8:32] = before[4, 8:32]
        for block in (4, blocks[kept - 1]):
            want[block, 40:4140] = before[block, 40:4140]
    for kernels in (portable_flash, reference_flash):
        cache, saved = before.clone(), torch.zeros(window + 3 * state).int()
        parts = StateParts.of(cache.view(-1), rows, slots=3)
        kernels.copy_states(parts, blocks, saved, None)
        cache.copy_(after)
        kernels.copy_states(parts, blocks, saved, torch.tensor([kept]).int())
        assert torch.equal(cache, want)
