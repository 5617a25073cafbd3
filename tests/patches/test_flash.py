"""A small GLM-5.3-Flash, planned by the planner, runs on the CPU engine and gives transformers' tokens and logits."""

import random
from itertools import accumulate

import pytest
import torch

from rigserve.bench.cpu_engine import CpuEngine
from rigserve.patches.swap import swapped
from rigserve.placement import planner
from rigserve.placement.hardware.rig import Host, Rig
from rigserve.placement.launch.settings import DISK_CACHE_VARIABLE
from rigserve.placement.models.config import shape_from_folder
from rigserve.placement.models.drafter import read_drafter
from rigserve.placement.options import PlanOptions
from tests import engine_calls as calls
from tests.checkpoint.by_hand import checkpoint, unpacked
from tests.flash import TOP_K, write_dflash, write_flash
from tests.oracle import Oracle

pytestmark = pytest.mark.engine

ARRIVALS = [(600, 12, 0), (50, 20, 3), (1, 6, 9), (71, 8, 9)]
"""Each request is its prompt length, its answer length and the step at which it arrives.

The top-k is 64, which the second request passes as it decodes. The first prompt spans two blocks and several chunks.
"""
BLOCK = 512
"""As in the real model, a block holds several pages of pools."""
TOLERANCE = 1e-3


def prompt(length):
    return random.Random(length).choices(range(256), k=length)


class Flash:
    def __init__(self, folder):
        self.folder, self.model = folder, write_flash(folder)

    def greedy(self, given, count):
        return self.model.generate(torch.tensor([given]), max_new_tokens=count, do_sample=False)[0, -count:].tolist()

    @torch.no_grad()
    def logits(self, given, answer):
        return self.model(torch.tensor([given + answer[:-1]])).logits[0, -len(answer) :]

    def error(self, engine, given, count):
        """Return the engine's answer, and the upper quartile of its tokens' largest errors in a logit.

        A wrong state spoils every later token. A near tie in the top-k spoils only one, and is no fault.
        """
        answer, logits = engine.run(calls.answer_with_logits, given, count)
        return answer, (torch.tensor(logits) - self.logits(given, answer)).abs().amax(1).quantile(0.75)

    def check(self, engine, given, count):
        """Return a lone request's answer, once it and its logits have proved to be transformers'."""
        answer, error = self.error(engine, given, count)
        assert error < TOLERANCE
        assert answer == self.greedy(given, count)
        return answer

    def with_mistakes(self, given, count):
        """Return the prompt and its answer, with wrong tokens whose distances put them at every place in a chunk."""
        wrong = set(accumulate((7, 14, 5, 8, 10) * count))
        return given + [token ^ (place in wrong) for place, token in enumerate(self.greedy(given, count))]


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    flash = Flash(tmp_path_factory.mktemp("flash"))
    # The comparisons below would say nothing of the indexer if the logits did not depend on its choice.
    indexer = next(module for name, module in flash.model.named_modules() if name.endswith(".indexer"))
    with swapped(indexer, index_topk=16 * TOP_K):
        unselected = flash.logits(prompt(200), [0])
    assert (unselected - flash.logits(prompt(200), [0])).abs().max() > 10 * TOLERANCE
    return flash


def start(folder, *vllm_args, **options):
    rig = Rig(hosts=[Host(name="local", gpu="cpu", count=4)])
    options = PlanOptions(**{"tp": 1, "context": 1024, "max_batched_tokens": 203, "kernels": "portable"} | options)
    layout = planner.plan(rig, shape_from_folder(folder), options).plan.layout
    return CpuEngine(folder, layout, f"--block-size={BLOCK}", *vllm_args)


def answers_to(engine, *requests):
    asked = [(tokens, {"max_tokens": count, "ignore_eos": True}, at) for tokens, count, at in requests]
    return engine.run(calls.generate, *asked)


def check_traffic_and_a_next_turn(flash, engine):
    expected = [flash.greedy(prompt(length), count) for length, count, _ in ARRIVALS]
    assert answers_to(engine, *((prompt(length), count, at) for length, count, at in ARRIVALS)) == expected
    assert engine.run(calls.metric, "vllm:prefix_cache_hits") == 0
    flash.check(engine, prompt(600) + expected[0] + prompt(41), 6)
    assert engine.run(calls.metric, "vllm:prefix_cache_hits") == BLOCK


def outcomes(engine, work):
    before = engine.run(calls.chunk_outcomes)
    work()
    return engine.run(calls.chunk_outcomes) - before


class TestThreeStagesWithEveryKindOfDraft:
    """The tests share one engine, and the last one breaks it."""

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, flash):
        options = {"mtp": 3, "draft_weights": "int8", "context_drafts": True, "host_cache": 32 * BLOCK}
        with start(flash.folder, layers=(2, 2, 2), **options) as engine:
            engine.run(calls.always_speculate)
            yield engine

    def test_requests_that_come_and_go_get_transformers_tokens_also_after_a_prefix_cache_hit(self, flash, engine):
        check_traffic_and_a_next_turn(flash, engine)
        accepted, drafted = (
            engine.run(calls.metric, f"vllm:spec_decode_num_{n}_tokens") for n in ("accepted", "draft")
        )
        assert 0.1 * drafted < accepted < 0.9 * drafted

    def test_an_evicted_prefix_comes_back_from_host_memory_with_its_states(self, flash, engine):
        answers_to(engine, (prompt(530), 1, 0))
        engine.run(calls.empty_prefix_cache)
        flash.check(engine, prompt(530) + prompt(9), 4)
        assert engine.run(calls.metric, "vllm:external_prefix_cache_hits") == BLOCK

    def test_double_steps_are_rolled_back_exactly_and_pause_at_the_end_of_a_block(self, flash, engine):
        counts = outcomes(engine, lambda: flash.check(engine, prompt(BLOCK - 24), 44))
        assert (counts["stood"] > 0, counts["dropped"] > 0) == (True, True)

    @pytest.mark.parametrize("length", [BLOCK + 1, pytest.param(BLOCK + 2, marks=pytest.mark.long)])
    def test_an_answer_that_ends_just_after_a_block_leaves_every_stage_its_state(self, flash, engine, length):
        given, hits = prompt(length - 5), engine.run(calls.metric, "vllm:prefix_cache_hits")
        flash.check(engine, given + answers_to(engine, (given, 5, 0))[0] + prompt(3), 4)
        assert engine.run(calls.metric, "vllm:prefix_cache_hits") - hits == BLOCK

    def test_context_drafts_are_rolled_back_exactly_and_pause_at_the_end_of_a_block(self, flash, engine):
        given = prompt(BLOCK - 38)
        engine.run(calls.script_copies, flash.with_mistakes(given, 60))
        counts = outcomes(engine, lambda: flash.check(engine, given, 60))
        assert (counts["stood"] > 3, counts["dropped"] > 3, counts["context_accepted"] > 15) == (True, True, True)

    @pytest.mark.long
    def test_two_requests_that_copy_share_the_snapshots(self, flash, engine):
        requests, answers = [(prompt(31), 90, 0), (prompt(32), 50, 9)], []
        engine.run(calls.script_copies, *(flash.with_mistakes(given, count) for given, count, _ in requests))
        counts = outcomes(engine, lambda: answers.extend(answers_to(engine, *requests)))
        assert answers == [flash.greedy(given, count) for given, count, _ in requests]
        assert (counts["stood"] > 3, counts["dropped"] > 3) == (True, True)

    def test_without_the_snapshots_the_logits_are_wrong(self, flash, engine):
        engine.run(calls.script_copies, flash.with_mistakes(prompt(33), 20))
        engine.run(calls.on_ranks, calls.keep_invalid_chunks)
        assert flash.error(engine, prompt(33), 20)[1] > 10 * TOLERANCE


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {"layers": (6,), "mtp": 0},
        {"layers": (4, 2), "mtp": 3},
        {"layers": (2, 4), "mtp": 2, "tp": 2, "pipespec": True},
    ],
    ids=["PP1", "PP2", "TP2 x PP2"],
)
def test_other_layouts_give_transformers_tokens_unless_rejected_states_are_kept(flash, options):
    with start(flash.folder, **options) as engine:
        check_traffic_and_a_next_turn(flash, engine)
        flash.check(engine, prompt(40), 30)
        if options["mtp"]:
            engine.run(calls.on_ranks, calls.keep_rejected_states)
            assert flash.error(engine, prompt(41), 30)[1] > 10 * TOLERANCE


@pytest.mark.long
def test_a_prefix_comes_back_from_disk_with_its_states_after_a_restart(flash, tmp_path, monkeypatch):
    monkeypatch.setenv(DISK_CACHE_VARIABLE, str(tmp_path))
    for hit in (0, BLOCK):
        with start(flash.folder, layers=(2, 4), mtp=2, disk_cache="1GB") as engine:
            flash.check(engine, prompt(530) + prompt(hit // 64 + 1), 4)
            engine.run(calls.finish_transfers)
            assert engine.run(calls.metric, "vllm:external_prefix_cache_hits") == hit


@pytest.mark.long
def test_the_warm_up_leaves_nothing_behind(flash):
    options = {"layers": (2, 4), "mtp": 2, "context_drafts": True, "max_seqs": 2, "max_batched_tokens": 48}
    with start(flash.folder, **options) as engine:
        (left, _, _), (left_on_last, double_steps, _) = engine.run(calls.on_ranks, calls.warm_up)
        assert (left, left_on_last, double_steps > 0) == (0, 0, True)
        flash.check(engine, prompt(70), 20)


@pytest.mark.long
def test_a_separate_drafter_gets_its_hidden_states_from_every_stage_and_changes_no_token(flash, tmp_path):
    layers, given, outputs = [0, 1, 2, 5], prompt(40), []
    language_model = flash.model.model.language_model
    hooks = [
        language_model.layers[each].register_forward_hook(lambda *call: outputs.append(call[2][0])) for each in layers
    ]
    flash.logits(given, [0])
    for hook in hooks:
        hook.remove()
    with start(
        flash.folder, layers=(2, 2, 2), drafter=read_drafter(write_dflash(tmp_path / "dflash", layers))
    ) as engine:
        inputs, embedding = map(torch.tensor, engine.run(calls.drafter_inputs, given))
        assert (inputs - torch.cat([streams[0].mean(1) for streams in outputs], 1)).abs().max() < TOLERANCE
        assert torch.equal(embedding[:256], language_model.embed_tokens.weight[:256])
        check_traffic_and_a_next_turn(flash, engine)
        assert engine.run(calls.metric, "vllm:spec_decode_num_draft_tokens") > 50


@pytest.mark.long
def test_a_sample_with_int4_experts_gives_transformers_tokens(tmp_path):
    folder = tmp_path / "int4"
    assert checkpoint("sample", folder, "--family", "glm-5.3-flash", "--format", "int4", "--layers", 4).status == 0
    expected = Oracle(unpacked(folder, tmp_path / "plain")).greedy(prompt(200), 16)
    with start(folder, layers=(2, 2), mtp=0) as engine:
        assert answers_to(engine, (prompt(200), 16, 0)) == [expected]
