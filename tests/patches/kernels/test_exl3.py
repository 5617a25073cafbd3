"""Test the EXL3 kernels against the reference, and the reference against exllamav3."""

import hashlib
import importlib.util
import random
from pathlib import Path

import pytest
import torch

from rigserve.patches.kernels.experts.exl3 import grouped, portable, products, reference
from rigserve.patches.kernels.experts.exl3.reference import DOWN, Experts
from rigserve.patches.kernels.experts.pairs import sort_pairs
from tests.patches.batches import DTYPE, ON_GPU, error, needs_gpu

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("seeded_device")]
HIDDEN, WIDTH, EXPERTS = (6144, 512, 12) if ON_GPU else (256, 128, 3)
TOLERANCE = 3e-3 if ON_GPU else 1e-3  # The products take fp16 inputs, in the interpreter too.

DIGESTS = {
    3: "f90aa9bd384cb201b8ad79f2ca627e66f953ab5a83c3f416a7c20b7ebb57a710",
    4: "c7da6f6296683e7555824dd505c2b0006d41086ac3224f602556991fdd86e966",
}
"""These are the SHA-256 digests of `trellis_of(bits)` as exllamav3 1.6.5's CUDA kernel decoded it."""


def trellis_of(bits, inputs=256, outputs=384):
    data = bytearray(random.Random(bits).randbytes(inputs * outputs * bits // 8))
    trellis = torch.frombuffer(data, dtype=torch.int16).view(inputs // 16, outputs // 16, -1)
    return trellis.to(torch.get_default_device())


def digest(values):
    return hashlib.sha256(values.contiguous().cpu().numpy().tobytes()).hexdigest()


def layer(shared=False, width=WIDTH):
    def trellis(inputs, outputs):
        return torch.randint(-(2**15), 2**15, (inputs // 16, outputs // 16, 16 * int(torch.randint(3, 5, ()))))

    shapes = [(HIDDEN, width), (HIDDEN, width), (width, HIDDEN)] * EXPERTS
    first, last = torch.randn(1 if shared else EXPERTS, 3, HIDDEN).half().split([2, 1], 1)
    middle = (torch.randn(EXPERTS, 3, width) / HIDDEN**0.5).half()
    return Experts.pack([trellis(*shape).short() for shape in shapes], first.contiguous(), middle, last[:, 0])


def routed(count, top_k=2):
    return torch.rand(count, top_k), torch.rand(count, EXPERTS).argsort()[:, :top_k].int().contiguous()


@pytest.mark.parametrize("bits", DIGESTS)
def test_the_reference_decodes_as_exllamav3_did(bits):
    assert digest(reference.decode_trellis(trellis_of(bits))) == DIGESTS[bits]


@needs_gpu
@pytest.mark.gpu
def test_exllamav3_reconstructs_the_same_weights(tmp_path):
    """Importing the package would compile all of it, so this builds the one file that reconstructs."""
    from torch.utils.cpp_extension import load

    if not (package := importlib.util.find_spec("exllamav3")):
        pytest.skip("needs `pip install --no-deps exllamav3`")
    source = Path(package.origin).parent / "exllamav3_ext/quant/reconstruct"
    (tmp_path / "binding.cpp").write_text(
        f'#include <torch/library.h>\n#include "{source}.cuh"\nTORCH_LIBRARY(exllamav3, m) {{'
        'm.def("inner", [](at::Tensor w, at::Tensor t) { reconstruct(w, t, t.size(2) / 16, true, false); });'
        'm.def("whole", [](at::Tensor w, at::Tensor t, at::Tensor u, at::Tensor v) {'
        "reconstruct_had_slice(w, t, u, v, t.size(2) / 16, true, false, 0); }); }"
    )
    load("exllamav3_part", [tmp_path / "binding.cpp", f"{source}.cu"], build_directory=tmp_path, is_python_module=False)
    for bits in DIGESTS:
        trellis, (inner, whole) = trellis_of(bits), torch.empty(2, 256, 384).half()
        suh, svh = torch.randn(256).half(), torch.randn(384).half()
        torch.ops.exllamav3.inner(inner, trellis)
        torch.ops.exllamav3.whole(whole, trellis, suh, svh)
        print(f"\n{bits} bits: {digest(inner)}, error {error(reference.reconstruct(trellis, suh, svh), whole):.5f}")
        assert torch.equal(reference.decode_trellis(trellis), inner)
        assert error(reference.reconstruct(trellis, suh, svh), whole) < 2e-3  # It rounds to fp16 at each step.


@pytest.mark.parametrize("bits", DIGESTS)
def test_the_kernel_decodes_every_value_exactly(bits):
    trellis = trellis_of(bits, 128, 128)
    experts = Experts.pack([trellis] * 3, *(torch.ones(1, *shape).half() for shape in ((2, 128), (3, 128), (128,))))
    blocks = sort_pairs(torch.zeros(128, 1, dtype=torch.int32), 1)
    got = products.multiply(torch.eye(128).half()[:, None], blocks, experts, DOWN, 128).sum((1, 2))
    assert torch.equal(got.half(), reference.decode_trellis(trellis))


@pytest.mark.parametrize("count", [1, 30, 400, 2100])
def test_each_pair_is_in_one_block_of_its_expert(count):
    topk_ids = (torch.rand(count, 1) ** 3 * 41).int() - 1
    pairs, expert_ids = sort_pairs(topk_ids, 40)
    pairs, expert_ids = pairs[expert_ids >= 0], expert_ids[expert_ids >= 0, None].expand(-1, pairs.shape[1])
    assert sorted(pairs[pairs >= 0].tolist()) == (topk_ids[:, 0] >= 0).nonzero()[:, 0].tolist()
    assert torch.equal(topk_ids[pairs[pairs >= 0], 0], expert_ids[pairs >= 0])


@pytest.mark.parametrize(("count", "shared"), [(2, False), (EXPERTS * 3, True), (EXPERTS * 7, False)])
def test_a_layer_of_mixed_experts_with_padding(count, shared):
    experts, tokens, (topk_weights, topk_ids) = layer(shared), torch.randn(count, HIDDEN).to(DTYPE), routed(count)
    assert experts.bits.unique().tolist() == [3, 4]
    topk_ids[-1], tokens[-1] = -1, torch.nan
    got = portable.run_experts(tokens, topk_weights, topk_ids, experts)
    assert error(got, reference.run_experts(tokens, topk_weights, topk_ids, experts)) < TOLERANCE
    assert not got[-1].any()
    assert not ON_GPU or torch.equal(got, portable.run_experts(tokens, topk_weights, topk_ids, experts))


@pytest.mark.parametrize("size", [1e-9, 1e7] if ON_GPU else [1.0])
def test_the_prefill_kernel_on_blocks_of_every_size(size):
    sizes = torch.tensor([1, 75, 33, 32, *[9] * (EXPERTS - 3)])
    topk_ids = torch.arange(-1, EXPERTS).repeat_interleave(sizes).int()[torch.randperm(int(sizes.sum()))][:, None]
    experts, tokens = layer(width=max(WIDTH, 256)), (torch.randn(len(topk_ids), HIDDEN) * size).to(DTYPE)
    assert grouped.suits(len(tokens) // EXPERTS, HIDDEN, max(WIDTH, 256))
    assert experts.bits.unique().tolist() == [3, 4]
    arguments = (tokens, torch.rand(len(tokens), 1), topk_ids, experts)
    got = portable.run_experts(*arguments)
    assert error(got, reference.run_experts(*arguments)) < TOLERANCE
    assert not ON_GPU or torch.equal(got, portable.run_experts(*arguments))


@pytest.mark.parametrize("size", [1e-9, 1e7])
def test_activations_beyond_the_range_of_fp16(size):
    arguments = ((torch.randn(1, HIDDEN) * size).to(DTYPE), *routed(1, 1), layer())
    assert error(portable.run_experts(*arguments), reference.run_experts(*arguments)) < TOLERANCE
