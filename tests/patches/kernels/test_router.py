"""Test the fused norm and router against its reference."""

import pytest
import torch

from rigserve.patches.kernels import portable, reference
from rigserve.patches.kernels.formats import Norm, Router
from tests.patches.batches import DTYPE, ON_GPU, TOLERANCE, error

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("seeded_device")]
WIDTH, EXPERTS, TOP_K = (6144, 256, 8) if ON_GPU else (640, 24, 3)


def inputs(count, size=1.0, experts=EXPERTS):
    hidden, residual = (torch.randn(2, count, WIDTH) * size).to(DTYPE)
    norm = Norm((torch.rand(WIDTH) + 0.5).to(DTYPE), 1e-5 * size**2)
    # Biases of both signs make the values that are compared cross zero.
    router = Router((torch.randn(experts, WIDTH) / WIDTH**0.5).to(DTYPE), torch.randn(experts) / 4 - 0.9, TOP_K, 2.5)
    return hidden, residual, norm, router


@pytest.mark.parametrize(
    ("count", "size", "experts"), [(1, 1.0, EXPERTS), (3, 1e-15, EXPERTS), (8, 1e15, 168), (9, 1.0, 8), (32, 1.0, 8)]
)
def test_the_router_equals_its_reference(count, size, experts):
    hidden, residual, norm, router = inputs(count, size, experts)
    is_padding = torch.arange(count) == 1 if count > 1 else None
    got, want = (kernels.route(hidden, residual, norm, router, is_padding) for kernels in (portable, reference))
    assert torch.equal(got.residual, want.residual)
    assert error(got.normed, want.normed) < TOLERANCE
    assert error(got.topk_weights.sort().values, want.topk_weights.sort().values) < 4 * TOLERANCE
    # In BF16, rounding may swap experts that nearly tie, so the scores of the chosen ones are compared.
    scores = (want.normed.float() @ router.weight.float().T).sigmoid() + router.bias
    ours, best = (scores.gather(1, each.topk_ids.clamp(min=0).long()) for each in (got, want))
    assert (ours - best).abs().max() < TOLERANCE
    assert torch.equal(got.topk_ids < 0, want.topk_ids < 0)
    if count > 8:
        assert got.pairs is want.pairs is None
    else:
        expert, token = (got.pairs >= 0).nonzero().T
        pairs = got.pairs[expert, token]
        assert torch.equal(pairs.sort().values, (got.topk_ids.flatten() >= 0).nonzero()[:, 0].int())
        assert torch.equal(got.topk_ids.flatten()[pairs], expert.int())
        assert torch.equal(pairs // TOP_K, token.int())
    assert ON_GPU or all(map(torch.equal, got[3 : 5 if count <= 8 else 4], want[3:]))
    assert not ON_GPU or all(map(torch.equal, got[:4], portable.route(hidden, residual, norm, router, is_padding)))


def test_ties_go_to_the_lower_expert():
    hidden, residual, norm, router = inputs(1)
    router = router._replace(weight=torch.zeros_like(router.weight), bias=(torch.arange(EXPERTS) % 2).float())
    for kernels in (portable, reference):
        assert kernels.route(hidden, residual, norm, router, None).topk_ids.tolist() == [[*range(1, 2 * TOP_K, 2)]]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_token_of_nan_gets_distinct_experts_and_changes_no_other_token():
    hidden, residual, norm, router = inputs(3)
    clean = portable.route(hidden, residual, norm, router, None)
    hidden[1] = -torch.nan
    got = portable.route(hidden, residual, norm, router, None)
    assert len(set(got.topk_ids[1].tolist()) & set(range(EXPERTS))) == TOP_K
    assert all(torch.equal(ours[::2], theirs[::2]) for ours, theirs in zip(got[:4], clean, strict=False))
