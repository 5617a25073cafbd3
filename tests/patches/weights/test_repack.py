"""Test repacking experts for Marlin a few at a time."""

from types import SimpleNamespace

import pytest
import torch

from rigserve.patches.weights.repack import in_slices, repack_nvfp4
from tests.patches.batches import error, needs_gpu

pytestmark = pytest.mark.usefixtures("seeded_device")


def test_results_of_the_same_size_take_their_sources_memory():
    def convert(values, absent, scales):
        return values.mT.contiguous().view(torch.int32), absent, torch.cat([scales, scales], 1)

    sources = torch.randint(256, (10, 8, 4), dtype=torch.uint8), None, torch.rand(10, 3)
    want, got = convert(*sources), in_slices(convert, sources)
    assert torch.equal(got[0], want[0])
    assert torch.equal(got[2], want[2])
    assert (got[0].data_ptr(), got[1]) == (sources[0].data_ptr(), None)


@needs_gpu
@pytest.mark.gpu
def test_a_real_sized_layer_needs_little_room_and_computes_what_vllms_layout_does():
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import prepare_nvfp4_moe_layer_for_marlin
    from vllm.scalar_type import scalar_types

    stored = []
    for rows, columns in ((2048, 6144), (6144, 1024)):
        sizes = 2.0 ** torch.randint(-2, 8, (256, 1, 1))  # vLLM rescales by the largest scale that it is given.
        scales = ((torch.rand(256, rows, columns // 16) + 0.5) * sizes).to(torch.float8_e4m3fn)
        stored += [torch.randint(256, (256, rows, columns // 2), dtype=torch.uint8), scales, 0.01 / sizes.flatten()]
    layer = SimpleNamespace(
        num_experts=256, hidden_size=6144, intermediate_size_per_partition=1024, params_dtype=torch.bfloat16
    )
    tokens, outputs, overheads = torch.randn(16, 6144).bfloat16(), [], []
    routing = {"topk_weights": torch.rand(16, 8), "topk_ids": torch.randperm(256)[:128].view(16, 8).int()}
    for repack in (prepare_nvfp4_moe_layer_for_marlin, repack_nvfp4):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        names = ("w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2")
        laid_out = dict(zip(names, repack(layer, *stored, True), strict=True)) | {"bias1": None, "bias2": None}
        overheads.append((torch.cuda.max_memory_allocated() - before) / 2**30)
        outputs.append(fused_marlin_moe(tokens, **laid_out, **routing, quant_type_id=scalar_types.float4_e2m1f.id))
    print(f"\nGiB beyond the layer: vLLM {overheads[0]:.2f}, ours {overheads[1]:.2f}")
    assert error(*outputs) < 1e-3
    assert overheads[1] < 1 < overheads[0]
