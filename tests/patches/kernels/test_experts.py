"""Test NVFP4 and INT4 experts against plain products, on weights that vLLM's own code has laid out for Marlin."""

from itertools import cycle

import pytest
import torch
from torch.nn import functional

from rigserve.patches.kernels import reference, tuning
from rigserve.patches.kernels.experts import four_bit, grouped
from rigserve.patches.kernels.experts.marlin import PackedExperts
from rigserve.patches.kernels.experts.shared import Int8Weight
from rigserve.patches.kernels.formats import Norm, Router
from rigserve.patches.weights.packed import dequantize_nvfp4
from rigserve.placement.tuning import tuning_file
from rigserve.placement.tuning.workload import ExpertShape
from tests.patches.batches import DTYPE, ON_GPU, TOLERANCE, error, in_marlins_layout, needs_gpu

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("seeded_device")]
EXPERTS, HIDDEN, WIDTH = (5, 2048, 1024) if ON_GPU else (3, 128, 64)


def matrices(outputs, inputs, size):
    """Return random experts in Marlin's layout and as fp64 values. Scales span e4m3's normal range, and zero."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as fp4
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_scales
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm, marlin_weights

    laid_out, plain = [], []
    for multiplier in (torch.rand(EXPERTS) + 0.5) * size / inputs**0.5 / 200:
        codes, scales = torch.randint(16, (outputs, inputs)), torch.randint(8, 127, (outputs, inputs // 16))
        scales = (scales * (torch.rand(scales.shape) > 0.1)).byte().view(torch.float8_e4m3fn)
        plain.append(dequantize_nvfp4((codes[:, ::2] | codes[:, 1::2] << 4).byte(), scales, multiplier.item()).double())
        steps, factor = fp4.nvfp4_marlin_process_scales(marlin_permute_scales(scales.T.float(), inputs, outputs, 16))
        words = marlin_weights(codes.T, inputs, outputs, 4, get_weight_perm(4))
        laid_out.append((words, steps, fp4.nvfp4_marlin_process_global_scale(multiplier, torch.bfloat16) / factor))
    return PackedExperts(*map(torch.stack, zip(*laid_out, strict=True))), plain


def plain_products(tokens, topk_weights, topk_ids, gates_and_ups, downs, limit=torch.inf):
    want = torch.zeros(tokens.shape).double()
    for token, choice in (topk_ids >= 0).nonzero().tolist():
        gate, up = (gates_and_ups[topk_ids[token, choice]] @ tokens[token].double()).chunk(2)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        want[token] += downs[topk_ids[token, choice]] @ (functional.silu(gate) * up) * topk_weights[token, choice]
    return want


@pytest.mark.parametrize(("count", "size"), [(1, 1.0), (3, 1e15), (17, 1e-2)])
def test_every_variant_equals_the_plain_products(count, size):
    (first, gates_and_ups), (second, downs) = matrices(2 * WIDTH, HIDDEN, 1 / size), matrices(HIDDEN, WIDTH, 1)
    tokens, topk_weights = (torch.randn(count + 1, HIDDEN + 16) * size).to(DTYPE)[:, 16:], torch.rand(count + 1, 2)
    topk_ids = torch.rand(count + 1, EXPERTS).argsort()[:, :2].int().contiguous()
    topk_ids[0], tokens[0] = -1, torch.nan
    want = plain_products(tokens, topk_weights, topk_ids, gates_and_ups, downs)

    for variants in zip(four_bit.variants_for(HIDDEN), cycle(four_bit.variants_for(WIDTH))):
        arguments = (tokens, topk_weights, topk_ids, (first, second), variants)
        got = four_bit.run_experts(*arguments, torch.full_like(want, torch.nan, dtype=DTYPE))
        assert error(got, want) < TOLERANCE, variants
        assert not ON_GPU or torch.equal(got, four_bit.run_experts(*arguments, torch.empty_like(got)))


def int4_matrices(outputs, inputs, size):
    """Return random INT4 experts in Marlin's layout, and as fp64 values."""
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_moe_permute_scales
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm, marlin_weights

    codes = torch.randint(16, (EXPERTS, inputs, outputs))
    scales = (torch.randn(EXPERTS, inputs // 128, outputs) * size / inputs**0.5 / 4).to(DTYPE)
    words = torch.stack([marlin_weights(each, inputs, outputs, 4, get_weight_perm(4)) for each in codes])
    plain = ((codes - 8) * scales.double().repeat_interleave(128, 1)).mT
    return PackedExperts(words, marlin_moe_permute_scales(scales, inputs, outputs, 128)), plain


@pytest.mark.parametrize(("make", "size"), [(int4_matrices, 1e15), (int4_matrices, 1e-2), (matrices, 1.0)])
def test_both_kernels_read_int4_and_limit_swiglu(make, size):
    hidden, width, limit = max(HIDDEN, 256), max(WIDTH, 256), 0.7
    (first, gates_and_ups), (second, downs) = make(2 * width, hidden, 1 / size), make(hidden, width, 1)
    tokens, topk_weights = (torch.randn(3, hidden) * size).to(DTYPE), torch.rand(3, 2)
    batch = (tokens, topk_weights, torch.tensor([[0, 2], [2, -1], [2, 0]]).int())
    want, layer = plain_products(*batch, gates_and_ups, downs, limit), (first._replace(limit=limit), second)
    assert error(plain_products(*batch, gates_and_ups, downs), want) > 10 * TOLERANCE

    pairs_of_variants = list(zip(four_bit.variants_for(hidden), cycle(four_bit.variants_for(width)[::-1])))
    for variants in pairs_of_variants if ON_GPU else pairs_of_variants[:2]:
        assert error(four_bit.run_experts(*batch, layer, variants, torch.empty_like(tokens)), want) < TOLERANCE
    spaces = tuple(torch.full((2, 6, hidden), torch.nan, dtype=DTYPE))
    assert error(grouped.run_experts(*batch, layer, spaces, torch.empty_like(tokens)), want) < TOLERANCE


def int8_matrix(outputs, inputs, size):
    """Return a random INT8 projection in Marlin's layout, and as fp64 values."""
    codes = torch.randint(-128, 128, (inputs, outputs))
    scales = (torch.rand(inputs // 128, outputs) * size / inputs**0.5 / 40).to(DTYPE)
    return Int8Weight(*in_marlins_layout(codes, scales)), (codes * scales.double().repeat_interleave(128, 0)).T


@pytest.mark.parametrize(("count", "size"), [(1, 1e15), (8, 1.0), (19, 1e-2)])
def test_the_shared_expert_and_the_routers_table_of_pairs_give_the_plain_products(count, size):
    hidden, width = max(HIDDEN, 256), max(WIDTH, 256)
    (first, gates_and_ups), (second, downs) = matrices(2 * width, hidden, 1 / size), matrices(hidden, width, 1)
    up, shared_gate_and_up = int8_matrix(2 * width, hidden, 1 / size)
    down, shared_down = int8_matrix(hidden, width, 1)
    tokens, norm = torch.randn(count, hidden).to(DTYPE), Norm(torch.full((hidden,), size).to(DTYPE), 1e-5)
    router = Router((torch.randn(EXPERTS, hidden) / size / 50).to(DTYPE), torch.zeros(EXPERTS), 2, 2.5)
    routing = reference.route(tokens, tokens, norm, router, torch.arange(count) == 2)
    batch = (routing.normed, routing.topk_weights, routing.topk_ids)
    everyone = (routing.normed, torch.ones(count, 1), torch.zeros(count, 1).int())
    want = plain_products(*batch, gates_and_ups, downs) + plain_products(*everyone, [shared_gate_and_up], [shared_down])

    pairs_of_variants = list(zip(four_bit.variants_for(hidden), cycle(four_bit.variants_for(width))))
    for variants in pairs_of_variants if ON_GPU else pairs_of_variants[-1:]:
        got, again = torch.full((2, count, hidden), torch.nan, dtype=DTYPE)
        four_bit.run_experts(*batch, (first, second), variants, got, routing.pairs, (up, down))
        assert error(got, want) < TOLERANCE, variants
        if ON_GPU:
            assert torch.equal(got, four_bit.run_experts(*batch, (first, second), variants, again, None, (up, down)))


@pytest.mark.parametrize(("sizes", "size"), [((97, 64, 16), 1e15), ((0, 33, 65), 1e-2)])
def test_the_prefill_kernel_equals_the_plain_products_on_blocks_of_every_size(sizes, size):
    hidden, width = max(HIDDEN, 256), max(WIDTH, 128)
    (first, gates_and_ups), (second, downs) = matrices(2 * width, hidden, 1 / size), matrices(hidden, width, 1)
    topk_ids = torch.tensor([-1, 0, 1, 2]).repeat_interleave(torch.tensor([1, *sizes])).int()
    topk_ids = topk_ids[torch.randperm(len(topk_ids))].view(-1, 2 - len(topk_ids) % 2)
    tokens, topk_weights = (
        (torch.randn(len(topk_ids), hidden + 16) * size).to(DTYPE)[:, 16:],
        torch.rand(topk_ids.shape),
    )
    want = plain_products(tokens, topk_weights, topk_ids, gates_and_ups, downs)

    def run():
        spaces = torch.full((2, topk_ids.numel(), hidden), torch.nan, dtype=DTYPE)
        out = spaces[0, : len(tokens)]  # As in vLLM.
        return grouped.run_experts(tokens, topk_weights, topk_ids, (first, second), tuple(spaces), out)

    assert error(run(), want) < TOLERANCE
    assert not ON_GPU or torch.equal(run(), run())


@needs_gpu
@pytest.mark.gpu
def test_an_expert_beyond_four_gib_gives_what_marlin_does():
    from rigserve.patches.tuning.inputs import expert_layer, routed, run_grouped, run_marlin

    shape = ExpertShape(experts=256, per_token=8, hidden=6144, width=1024)
    layer, ((tokens, topk_weights, topk_ids),) = expert_layer(shape), routed(shape, 32, 1)[0]
    topk_ids[:, 0], topk_ids[:, 1:] = 255, torch.rand(32, 255).argsort()[:, :7]
    far, last = (PackedExperts(*(torch.cat([part] * 3) for part in each[:3])) for each in layer)
    far.words[:512] = 0
    assert far.words[:-1].nbytes > 4 << 30
    got = four_bit.run_experts(
        tokens, topk_weights, topk_ids + 512, (far, last), four_bit.VARIANTS[:2], torch.empty_like(tokens)
    )
    want = run_marlin(tokens, topk_weights, topk_ids, layer)
    assert error(got, want) < 2 * TOLERANCE  # Both round their results.
    assert error(run_grouped(tokens, topk_weights, topk_ids + 512, (far, last)), want) < 2 * TOLERANCE


def test_only_a_variant_that_fits_the_layer_is_taken_from_a_stored_tuning(monkeypatch, request):
    monkeypatch.setenv("RIGSERVE_STATE_DIR", str(request.path.parents[1] / "stored"))
    assert tuning_file.load("Card v1").experts == {}
    monkeypatch.setattr(tuning, "active", tuning_file.load("Card v1 experts"))
    assert [four_bit.tuned_variants(count, 6144, 1024, "nvfp4") for count in (1, 4, 5)] == [((4, 4), (4, 8))] * 2 + [
        None
    ]
    assert four_bit.tuned_variants(3, 6144, 256, "nvfp4") is four_bit.tuned_variants(3, 6144, 1024, "int4") is None
