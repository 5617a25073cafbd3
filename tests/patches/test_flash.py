"""A small GLM-5.3-Flash, planned by the planner, runs on the CPU engine and gives transformers' tokens."""

import random
from functools import cache

import pytest
import torch

from rigserve.bench.cpu_engine import CpuEngine
from rigserve.patches.swap import swapped
from rigserve.placement import planner
from rigserve.placement.hardware.rig import Host, Rig
from rigserve.placement.models.config import shape_from_folder
from rigserve.placement.options import PlanOptions
from tests import engine_calls as calls
from tests.checkpoint.by_hand import checkpoint, unpacked
from tests.flash import TOP_K, write_flash
from tests.oracle import Oracle

pytestmark = pytest.mark.engine

ARRIVALS = [(600, 24, 0), (50, 30, 3), (1, 6, 9), (71, 10, 9)]
"""Each request is its prompt length, its answer length and the step at which it arrives.

The top-k is 64, which the second request passes as it decodes. The first prompt spans two blocks and several chunks.
"""
BLOCKS = "--block-size=512"
"""As in the real model, a block then holds several pages of pools."""


def prompt(length):
    return random.Random(length).choices(range(256), k=length)


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flash")
    model = write_flash(folder)

    @cache
    def greedy(count, *tokens):
        output = model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
        return output[0, len(tokens) :].tolist()

    # The comparisons below would say nothing of the indexer if the answer did not depend on its choice.
    indexers = [module for name, module in model.named_modules() if name.endswith(".indexer")]
    with swapped(indexers[0], index_topk=16 * TOP_K), swapped(indexers[1], index_topk=16 * TOP_K):
        unselected = greedy.__wrapped__(24, *prompt(600))
    assert unselected != greedy(24, *prompt(600))
    return folder, greedy


def start(folder, **options):
    rig = Rig(hosts=[Host(name="local", gpu="cpu", count=4)])
    options = PlanOptions(context=1024, max_batched_tokens=203, kernels="portable", **options)
    return CpuEngine(folder, planner.plan(rig, shape_from_folder(folder), options).plan.layout, BLOCKS)


def answers_to(engine, *requests):
    asked = [(tokens, {"max_tokens": count, "ignore_eos": True}, at) for tokens, count, at in requests]
    return engine.run(calls.generate, *asked)


@pytest.mark.parametrize(
    ("tp", "layers", "drafts"),
    [(1, (2, 2), 3), *(pytest.param(*each, marks=pytest.mark.long) for each in ((1, (4,), 0), (2, (2, 2), 2)))],
)
def test_it_gives_transformers_tokens_also_after_a_prefix_cache_hit(flash, tp, layers, drafts):
    folder, greedy = flash
    with start(folder, tp=tp, layers=layers, mtp=drafts) as engine:
        expected = [greedy(count, *prompt(length)) for length, count, _ in ARRIVALS]
        assert answers_to(engine, *((prompt(length), count, at) for length, count, at in ARRIVALS)) == expected
        assert engine.run(calls.metric, "vllm:prefix_cache_hits") == 0
        next_turn = prompt(600) + expected[0] + prompt(41)
        assert answers_to(engine, (next_turn, 12, 0)) == [greedy(12, *next_turn)]
        assert engine.run(calls.metric, "vllm:prefix_cache_hits") > 0
        if drafts:
            accepted, drafted = (
                engine.run(calls.metric, f"vllm:spec_decode_num_{n}_tokens") for n in ("accepted", "draft")
            )
            assert 0.1 * drafted < accepted < 0.9 * drafted
            engine.run(calls.on_ranks, calls.keep_rejected_states)
            assert answers_to(engine, (prompt(50), 30, 0)) != expected[1:2]


@pytest.mark.long
def test_a_sample_with_int4_experts_gives_transformers_tokens(tmp_path):
    folder = tmp_path / "int4"
    assert checkpoint("sample", folder, "--family", "glm-5.3-flash", "--format", "int4", "--layers", 4).status == 0
    unpacked(folder, tmp_path / "plain")
    model = Oracle(tmp_path / "plain").model
    expected = model.generate(torch.tensor([prompt(200)]), max_new_tokens=16, do_sample=False)[0, 200:].tolist()
    with start(folder, tp=1, layers=(2, 2), mtp=0) as engine:
        assert answers_to(engine, (prompt(200), 16, 0)) == [expected]
