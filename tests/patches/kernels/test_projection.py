"""Test the INT8 projection against a plain product, on weights that vLLM's own code has laid out for Marlin."""

import pytest
import torch

from rigserve.common.errors import UserError
from rigserve.patches.kernels import projection, projection_async, tuning
from rigserve.patches.kernels.attention.sparse import Tiling, choose_tiling
from rigserve.patches.kernels.card import current_limits
from rigserve.patches.kernels.experts import grouped
from rigserve.patches.kernels.offline import ARCHITECTURES
from rigserve.placement.tuning import tuning_file
from tests.patches.batches import DTYPE, ON_GPU, TOLERANCE, error, in_marlins_layout

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("seeded_device")]
INPUTS, OUTPUTS = (6144 + 128, 2624) if ON_GPU else (640, 128)


@pytest.mark.parametrize(("count", "size"), [(1, 1.0), (3, 1e-15), (12, 1e15), (24, 1.0)])
@pytest.mark.parametrize("is_async", [False, True])
def test_every_variant_equals_the_plain_product(count, size, is_async):
    inputs = INPUTS - 128 * is_async
    codes, scales = torch.randint(-128, 128, (inputs, OUTPUTS)), (torch.rand(inputs // 128, OUTPUTS) / size).to(DTYPE)
    tokens, weight = (torch.randn(count, inputs + 16) * size).to(DTYPE)[:, 16:], in_marlins_layout(codes, scales)
    want = tokens.double() @ (codes * scales.double().repeat_interleave(128, 0))
    variants = projection.variants_for(count)[:: 1 if ON_GPU else 4]
    for variant in projection_async.variants_for(inputs, current_limits())[1 - ON_GPU :] if is_async else variants:
        got = projection.project(tokens, *weight, variant)
        assert error(got, want) < TOLERANCE, variant
        assert not ON_GPU or torch.equal(got, projection.project(tokens, *weight, variant))


def test_a_stored_tuning_steers_only_the_work_that_it_names(monkeypatch, request):
    monkeypatch.setenv("RIGSERVE_STATE_DIR", str(request.path.parents[1] / "stored"))
    limits, usual = ARCHITECTURES["sm_80"], choose_tiling(6, 32, 2048, "int8", ARCHITECTURES["sm_80"])
    assert tuning_file.load("Another card") == tuning_file.Tuning()
    assert projection.tuned_variant(3, 6144, 2624) is None
    monkeypatch.setattr(tuning, "active", tuning_file.load("Card v1"))
    assert projection.tuned_variant(3, 6144, 2624) == (32, 16)
    assert choose_tiling(3, 32, 2048, "int8", limits) == Tiling(16, 32, 8, 4)
    # These name variants that do not exist.
    assert projection.tuned_variant(12, 6144, 2624) is None
    assert choose_tiling(6, 32, 2048, "int8", limits) == usual


def test_a_stored_tuning_chooses_kernels_and_the_format_of_index_keys(monkeypatch, request):
    monkeypatch.setenv("RIGSERVE_STATE_DIR", str(request.path.parents[1] / "stored"))
    assert tuning.index_format(32) == "e4m3"
    monkeypatch.setattr(tuning, "active", tuning_file.load("Card v1 choices"))
    assert [tuning.index_format(heads) for heads in (32, 64)] == ["int8", "e4m3"]
    assert type(projection.tuned_variant(12, 8192, 6144)) is projection_async.AsyncVariant
    assert type(projection.tuned_variant(3, 8192, 6144)) is projection.ProjectionVariant
    assert projection.tuned_variant(12, 640, 128) is None  # That variant needs a multiple of 256 inputs.
    tuned = [grouped.is_tuned(count, 6144, 1024, "nvfp4") for count in (32, 1024, 1025, 8192)]
    assert tuned == [False, False, True, True]


def test_a_tuning_comes_back_as_saved_and_a_damaged_one_is_named():
    saved = tuning_file.Tuning(projections={tuning.product_key(8, 128, 64): projection.ProjectionVariant(16, 2)})
    path = tuning_file.update("NVIDIA CMP 170HX/8", {"projections": saved.projections})
    assert tuning_file.load("NVIDIA CMP 170HX/8") == saved
    path.write_text('{"version": 2}')
    with pytest.raises(UserError, match=r"NVIDIA-CMP-170HX-8\.json is damaged or from a later release"):
        tuning_file.load("NVIDIA CMP 170HX/8")
