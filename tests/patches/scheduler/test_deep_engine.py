"""These tests run context drafts and deep PipeSpec on the real CPU engine."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from rigserve.patches.context.drafter import ContextDrafter
from tests import engine_calls as calls
from tests.patches.scheduler.test_engine import check_traffic, prompt, start
from tests.servers import TIGHT_JSON

pytestmark = [pytest.mark.engine, pytest.mark.long]

DEEP = {"pipespec": True, "context_drafts": True}


def check_copying(engine, oracle, streams):
    before = engine.run(calls.chunk_outcomes)
    prompts = [prompt(50, seed) for seed in range(streams)]
    requests = [(each, {"max_tokens": 150, "ignore_eos": True}, 9 * at) for at, each in enumerate(prompts)]
    assert engine.run(calls.generate, *requests) == [oracle.greedy(each, 150) for each in prompts]
    return engine.run(calls.chunk_outcomes) - before


class TestFourStages:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, model):
        with start(model, (2, 2, 2, 2), TIGHT_JSON, host_cache_tokens=2048, **DEEP) as engine:
            yield engine

    def test_the_warm_up_runs_every_width_and_leaves_nothing_behind(self, engine):
        *earlier, (left, _, logit_rows) = engine.run(calls.on_ranks, calls.warm_up)
        assert [left, *(each[0] for each in earlier)] == [0] * 4
        assert logit_rows >= {3, 6, 10, 16}
        assert engine.run(calls.chunk_outcomes)["context_drafted"] == 0

    @pytest.mark.parametrize("streams", [1, 2, 3])
    def test_greedy_tokens_are_transformers(self, engine, oracle, streams):
        counts = check_copying(engine, oracle, streams)
        assert 20 * streams < counts["context_accepted"] < counts["context_drafted"]

    def test_greedy_tokens_are_transformers_as_requests_come_and_go(self, engine, oracle):
        check_traffic(engine, oracle)

    def test_requests_that_overflow_the_pool_are_preempted_and_resume(self, engine, oracle):
        prompts = [prompt(150, seed) for seed in range(3)]
        requests = [(each, {"max_tokens": 170, "ignore_eos": True}, 0) for each in prompts]
        assert engine.run(calls.generate, *requests) == [oracle.greedy(each, 170) for each in prompts]
        assert engine.run(calls.metric, "vllm:num_preemptions") > 0

    def test_a_grammar_holds_inside_chunks(self, engine, model):
        tokenizer, before = AutoTokenizer.from_pretrained(model), engine.run(calls.chunk_outcomes)
        row = {"type": "object", "properties": {"a rather long name": {"enum": ["one", "two", "three"]}}}
        row |= {"required": [*row["properties"]], "additionalProperties": False}
        schema = {"type": "array", "items": row, "minItems": 8, "maxItems": 8}
        options = {"temperature": 1, "max_tokens": 400, "grammar": {"json": schema}}
        requests = [(tokenizer.encode(f"{seed}</think>"), options | {"seed": seed}, 0) for seed in range(2)]
        for answer in engine.run(calls.generate, *requests):
            assert [list(each) for each in json.loads(tokenizer.decode(answer[:-1]))] == [row["required"]] * 8
        counts = engine.run(calls.chunk_outcomes) - before
        assert (counts["context_accepted"] > 150, counts["stood"] > 0) == (True, True)

    def test_a_thinking_budget_holds_inside_chunks(self, engine, model, oracle):
        begin, end = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(["<think>", "</think>"])
        given, before = [*prompt(50), begin], engine.run(calls.chunk_outcomes)
        thoughts = oracle.greedy(given, 120)
        for budget in (7, 100, 101, 107, 120):
            options = {"max_tokens": budget + 11, "ignore_eos": True, "thinking_token_budget": budget}
            ended = [*thoughts[:budget], end]
            assert engine.run(calls.generate, (given, options, 0)) == [ended + oracle.greedy(given + ended, 10)]
        counts = engine.run(calls.chunk_outcomes) - before
        assert (counts["context_accepted"] > 20, counts["stood"] > 0) == (True, True)

    def test_a_seed_repeats_a_sampled_answer(self, engine):
        request = (prompt(5), {"temperature": 0.3, "seed": 1, "max_tokens": 100, "ignore_eos": True}, 0)
        before = engine.run(calls.chunk_outcomes)
        assert engine.run(calls.generate, request) == engine.run(calls.generate, request)
        assert (engine.run(calls.chunk_outcomes) - before)["context_accepted"] > 0


@pytest.mark.parametrize(("tp", "split", "mtp"), [(1, (8,), 1), (1, (4, 4), 3), (2, (4, 4), 2)])
def test_other_layouts_give_transformers_tokens(model, oracle, tp, split, mtp):
    with start(model, split, tp=tp, mtp=mtp, **DEEP) as engine:
        assert check_copying(engine, oracle, 1)["context_accepted"] > 20
        check_traffic(engine, oracle)


def z_score_of_copies(engine, oracle):
    """Compare how often a sampled token is the one that a match predicts with how often the model would choose it."""
    given, held, chances = prompt(2), 0, []
    (answer,) = engine.run(
        calls.generate, (given, {"temperature": 1, "seed": 0, "max_tokens": 500, "ignore_eos": True}, 0)
    )
    with torch.no_grad():
        rows = oracle.model(torch.tensor([given + answer])).logits[0, len(given) - 1 : -1].softmax(-1)
    drafter = ContextDrafter(given, len(given + answer))
    for token, row in zip(answer, rows, strict=True):
        if drafter.match:
            (predicted,) = drafter.draft(drafter.match, 0, 1)
            held += token == predicted
            chances.append(row[predicted].item())
        drafter.extend([token])
    print(f"\n{held} of {len(chances)} predictions held, where the model expects {sum(chances):.0f}")
    return (held - sum(chances)) / sum(chance * (1 - chance) for chance in chances) ** 0.5


def test_sampled_tokens_follow_the_model_and_a_broken_rule_is_caught(model, oracle):
    with start(model, (4, 4), **DEEP) as engine:
        engine.run(calls.always_copy)
        assert abs(z_score_of_copies(engine, oracle)) < 3.3
        assert engine.run(calls.chunk_outcomes)["context_accepted"] > 10
        engine.run(calls.on_ranks, calls.verify_copies_against_mtp_logits)
        assert abs(z_score_of_copies(engine, oracle)) > 3.3


def test_the_stage_benchmarks_chunks_run_at_any_width_and_leave_nothing_behind(model, oracle):
    with start(model, (8,), **DEEP) as engine:
        assert engine.run(calls.on_ranks, calls.benchmark_chunks) == [(0, 2 * (0 + 1 + 3 + 15))]
        check_copying(engine, oracle, streams=1)
