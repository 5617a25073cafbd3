"""A small Qwen hybrid, planned by the planner, runs on the CPU engine and gives transformers' tokens."""

import random

import pytest
import torch

from rigserve.bench.cpu_engine import CpuEngine
from rigserve.placement import planner
from rigserve.placement.hardware.rig import Host, Rig
from rigserve.placement.models.config import shape_from_folder
from rigserve.placement.options import PlanOptions
from tests import engine_calls as calls
from tests.qwen import write_qwen

pytestmark = [pytest.mark.engine, pytest.mark.long]

ARRIVALS = [(300, 30, 0), (150, 20, 3), (1, 6, 9), (70, 10, 9)]
"""Each request is its prompt length, its answer length and the step at which it arrives.

The prompt of one token joins a step of decodes, where vLLM would pad it with placeholder drafts.
"""


def prompt(length):
    return random.Random(length).choices(range(256), k=length)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    model = write_qwen(folder)

    def greedy(tokens, count):
        output = model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
        return output[0, len(tokens) :].tolist()

    return folder, greedy


def start(folder, **options):
    rig, options = (
        Rig(hosts=[Host(name="local", gpu="cpu", count=4)]),
        {"context": 512, "max_batched_tokens": 200} | options,
    )
    return CpuEngine(folder, planner.plan(rig, shape_from_folder(folder), PlanOptions(**options)).plan.layout)


@pytest.mark.parametrize(("tp", "layers", "drafts"), [(1, (4, 2), 2), (2, (3, 3), 0)])
def test_two_stages_give_transformers_tokens_also_after_a_prefix_cache_hit(qwen, tp, layers, drafts):
    folder, greedy = qwen
    with start(folder, tp=tp, layers=layers, mtp=drafts) as engine:
        assert {left for left, *_ in engine.run(calls.on_ranks, calls.warm_up)} == {0}
        requests = [(prompt(length), {"max_tokens": count, "ignore_eos": True}, at) for length, count, at in ARRIVALS]
        answers = engine.run(calls.generate, *requests)
        assert answers == [greedy(prompt(length), count) for length, count, _ in ARRIVALS]
        assert engine.run(calls.metric, "vllm:prefix_cache_hits") == 0
        next_turn = prompt(300) + answers[0] + prompt(40)
        assert engine.run(calls.generate, (next_turn, {"max_tokens": 20, "ignore_eos": True}, 0)) == [
            greedy(next_turn, 20)
        ]
        assert engine.run(calls.metric, "vllm:prefix_cache_hits") > 0
        if drafts:
            accepted, drafted = (
                engine.run(calls.metric, f"vllm:spec_decode_num_{n}_tokens") for n in ("accepted", "draft")
            )
            assert 0 < accepted < drafted
