from dataclasses import asdict, replace

import numpy as np
import pytest

from rigserve.placement.constants import FITTED
from rigserve.placement.cost.memory import EngineSettings, MemoryModel
from scripts.fit_cost_model import PRIORS, fit
from scripts.published import figures, kernel_figures, pipeline_of

PRODUCTION = {"rig": "c", "p2p": True, "tp": 2, "layers": [22, 20, 20, 16], "mtp": 2}


def test_the_shipped_constants_are_what_the_script_fits():
    shipped = np.log([asdict(FITTED)[name] for name in PRIORS])
    assert fit(figures() + kernel_figures(), shipped) == pytest.approx(shipped, abs=0.01), "run the script with --write"


@pytest.mark.parametrize("change", [{"pcie_gb_s": 2}, {"p2p": False}, {"all_reduce": "nccl"}, {"power_cap_w": 100}])
def test_worse_hardware_is_never_faster(change):
    good = pipeline_of(PRODUCTION)
    bad = replace(good, stage_configs=tuple(replace(stage_config, **change) for stage_config in good.stage_configs))
    assert bad.decode_tok_s(8) < good.decode_tok_s(8)
    assert bad.decode_tok_s(1) <= good.decode_tok_s(1)
    assert bad.prefill_tok_s(16_384) < good.prefill_tok_s(16_384)


def test_one_cut_off_an_indexer_layer_slows_every_hop():
    clean, relayed = (pipeline_of(PRODUCTION | {"layers": layers}) for layers in ([22, 20, 20, 16], [21, 21, 20, 16]))
    load = clean.speed.decode(1, 4)
    hops = zip(clean.stage_terms(load)[1:], relayed.stage_terms(load)[1:], strict=True)
    assert all(before.hops < after.hops for before, after in hops)


def test_the_longest_context_leaves_every_shorter_one_fitting():
    """Stock vLLM's buffer is larger at 256K tokens than just beyond."""
    pipeline = pipeline_of({"rig": "d", "tp": 2, "bw_stages": 1, "layers": [78], "kv_cache": "fp8"})
    for utilization in np.arange(0.9, 1, 0.002):
        stage_config = replace(pipeline.stage_configs[0], utilization=utilization)
        memory = MemoryModel(pipeline.shape, stage_config, EngineSettings(0, 8))
        longest = memory.tokens(0, 33, None)
        assert all(memory.stage(0, 33, length).tokens >= length for length in (longest, min(longest, 262_144)))
        assert memory.stage(0, 33, longest + 64).tokens < longest + 64


@pytest.mark.parametrize(("checkpoint", "dense"), [("qwen3-next-80b", True), ("qwen3.8-flash-next", False)])
def test_only_dense_attention_runs_at_the_rate_of_a_matrix_product(checkpoint, dense):
    pipeline = pipeline_of({"rig": "k", "checkpoint": checkpoint, "tp": 1, "layers": [48]})
    slower = replace(pipeline, constants=replace(FITTED, gemm_share=FITTED.gemm_share / 2))
    before, after = (each.stage_terms(each.speed.prefill(32_768))[0].attention for each in (pipeline, slower))
    assert (after > before) == dense


def test_a_decode_at_a_long_context_waits_for_each_indexers_top_k():
    """The top-k alone is quoted as 13 µs at 4K keys and 244 at 131K."""
    pipeline = replace(pipeline_of(PRODUCTION | {"mtp": 0}), constants=replace(FITTED, indexer_share=1e9))
    indexers = sum(layer.indexer for layer in pipeline.shape.blocks)
    assert pipeline.step_ms(131_072) - pipeline.step_ms(4096) == pytest.approx(indexers * 0.231)
