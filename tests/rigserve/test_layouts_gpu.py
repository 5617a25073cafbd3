"""EXL3 experts, the NVFP4 cache, the 4-bit drafter and context parallelism, served on a real card under CUDA graphs."""

import random
import statistics
import sys
from contextlib import ExitStack

import pytest
import torch

from rigserve.placement.models.exl3 import KEY
from rigserve.placement.plan import Layout, Stage
from tests.oracle import Oracle, edited, reconstructed
from tests.servers import SERVE_LAYOUT, Server, rigserve

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card"),
]

ENGINES = {
    "exl3": ("exl3", "int8", {"tp": 1, "draft_weights": "int8"}, 0.02),
    "nvfp4": ("bf16", "nvfp4", {"tp": 1, "draft_weights": "nvfp4"}, 0.04),
    "dcp": ("exl3", "int8", {"tp": 2, "dcp": 2}, 0.02),
}
"""The sample's format, the cache, the rest of the layout, and the mean gap to allow. Two ranks share the one card."""


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    """Those that the selected tests use, each with a plain copy of its model."""
    wanted = [test.callspec.params["name"] for test in request.session.items if test.module is request.module]
    with ExitStack() as stack:
        servers = {}
        for name in wanted:
            (form, cache, settings, _), model = ENGINES[name], tmp_path_factory.mktemp(name) / "glm"
            options = ["--real-attention", "--layers", 4, "--format", form, "--tp", settings["tp"]]
            assert rigserve("checkpoint", "sample", model, *options).returncode == 0
            stage = Stage(gpu="any", layers=4, kv_cache=cache, kernels="portable")
            layout = Layout(stages=(stage,), context=8192, mtp=2, **settings).model_dump_json()
            server = stack.enter_context(Server(model, layout, program=(sys.executable, "-c", SERVE_LAYOUT)))
            servers[name] = server, edited(model, model.with_name("plain"), reconstructed, **{KEY: None})
        yield servers


@pytest.mark.parametrize("name", ENGINES)
def test_greedy_answers_are_near_those_of_transformers_and_the_same_after_a_restart(served, name):
    server, plain = served[name]
    oracle, gaps = Oracle(plain), []
    for length in (40, 2030, 2500):
        given = random.Random(length).choices(range(64, 90), k=length)
        answer = server.api.greedy(given, 64)[0]
        gaps += oracle.shortfalls(given, answer)
    print(f"\n{name}: {gaps.count(0)} of {len(gaps)} first choices, mean gap {statistics.fmean(gaps):.4f}")
    assert statistics.fmean(gaps) < ENGINES[name][-1]
    assert server.api.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    assert "Capturing" in server.output

    before = server.api.greedy([70] * 40, 32)[0]
    server.kill_rank()
    assert server.api.greedy([70] * 40, 32)[0] == before
    assert server.ranks_that_took_weights() == list(range(ENGINES[name][2]["tp"]))
