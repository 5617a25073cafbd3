"""Test the INT8 projection against a plain product, on weights that vLLM's own code has laid out for Marlin."""

import pytest
import torch

from rigserve.common.errors import UserError
from rigserve.patches.kernels import projection, tuning
from rigserve.patches.kernels.attention.sparse import Tiling, choose_tiling
from rigserve.patches.kernels.offline import ARCHITECTURES
from rigserve.placement.tuning import tuning_file
from tests.patches.batches import DTYPE, ON_GPU, TOLERANCE, error

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("seeded_device")]
INPUTS, OUTPUTS = (6144 + 128, 2624) if ON_GPU else (640, 128)


@pytest.fixture(scope="module")
def layout():
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_scales
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import get_weight_perm, marlin_weights

    def lay_out(codes, scales):
        words = marlin_weights(codes + 128, INPUTS, OUTPUTS, 8, get_weight_perm(8))
        return words, marlin_permute_scales(scales, INPUTS, OUTPUTS, projection.GROUP)

    return lay_out


@pytest.mark.parametrize(("count", "size"), [(1, 1.0), (3, 1e-15), (12, 1e15), (24, 1.0)])
def test_every_variant_equals_the_plain_product(layout, count, size):
    codes, scales = torch.randint(-128, 128, (INPUTS, OUTPUTS)), (torch.rand(INPUTS // 128, OUTPUTS) / size).to(DTYPE)
    tokens, weight = (torch.randn(count, INPUTS + 16) * size).to(DTYPE)[:, 16:], layout(codes, scales)
    want = tokens.double() @ (codes * scales.double().repeat_interleave(128, 0))
    for variant in projection.variants_for(count)[:: 1 if ON_GPU else 4]:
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


def test_a_tuning_comes_back_as_saved_and_a_damaged_one_is_named():
    saved = tuning_file.Tuning(projections={tuning.product_key(8, 128, 64): projection.ProjectionVariant(16, 2)})
    path = tuning_file.update("NVIDIA CMP 170HX/8", {"projections": saved.projections})
    assert tuning_file.load("NVIDIA CMP 170HX/8") == saved
    path.write_text('{"version": 2}')
    with pytest.raises(UserError, match=r"NVIDIA-CMP-170HX-8\.json is damaged or from a later release"):
        tuning_file.load("NVIDIA CMP 170HX/8")
