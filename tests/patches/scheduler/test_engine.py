"""These tests run PipeSpec, spreading, fair prefill, packed hops and the host cache on the real CPU engine."""

import json
import random
import shutil
import string

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from rigserve.bench.cpu_engine import STOCK_SCHEDULER, CpuEngine
from rigserve.placement.plan import Layout, Stage
from tests import engine_calls as calls
from tests.servers import TIGHT_JSON

pytestmark = pytest.mark.engine

POOL_PAGES = 12


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def start(model, split, *flags, tp=1, mtp=2, **features):
    stages = [Stage(gpu="cpu", layers=layers) for layers in split]
    layout = Layout(tp=tp, stages=stages, context=512, max_batched_tokens=96, mtp=mtp, **features)
    return CpuEngine(model, layout, f"--num-gpu-blocks-override={POOL_PAGES}", *flags)


def check_traffic(engine, oracle):
    """Check the tokens as a lone request crosses a page and the top-k, others join it, and it ends alone again."""
    arrivals = [(100, 90, 0), (200, 6, 30), *((length, 8, 45) for length in (1, 2, 3, 4))]
    requests = [(prompt(length), {"max_tokens": count, "ignore_eos": True}, at) for length, count, at in arrivals]
    assert engine.run(calls.generate, *requests) == [oracle.greedy(prompt(size), count) for size, count, _ in arrivals]


@pytest.mark.long
def test_the_warm_up_of_a_card_runs_pipespec_and_mixed_steps_and_leaves_nothing_behind(model, oracle):
    with start(model, (3, 5), pipespec=True, host_cache_tokens=2048) as engine:
        (first_left, *_), (last_left, double_steps, logit_rows) = engine.run(calls.on_ranks, calls.warm_up)
        assert (first_left, last_left, double_steps > 0) == (0, 0, True)
        assert logit_rows >= {*range(1, 9), *range(3, 25, 3), 16}
        check_traffic(engine, oracle)


class TestEverythingOn:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, model):
        # The last stage has the more layers, and so the larger pages.
        with start(model, (3, 5), TIGHT_JSON, pipespec=True, host_cache_tokens=2048) as engine:
            yield engine

    def test_greedy_tokens_are_transformers_as_requests_come_and_go(self, engine, oracle):
        check_traffic(engine, oracle)
        assert min(engine.run(calls.chunk_outcomes)[outcome] for outcome in ("stood", "dropped")) > 0

    def test_an_answer_ends_at_its_stop_token_or_its_limit_in_either_chunk(self, engine, oracle):
        answer = oracle.greedy(prompt(100), 30)
        for end in range(8, 14):
            by_token = {"max_tokens": 60, "stop_token_ids": [answer[end]]}
            assert engine.run(calls.generate, (prompt(100), by_token, 0)) == [answer[: answer.index(answer[end]) + 1]]
        assert engine.run(calls.generate, (prompt(100), {"max_tokens": 14}, 0)) == [answer[:14]]

    def test_a_decode_step_is_one_message_and_no_pickle(self, engine):
        engine.run(calls.on_ranks, calls.count_messages)
        engine.run(calls.generate, (prompt(2), {"max_tokens": 20}, 0))
        sent = engine.run(calls.on_ranks, calls.messages)[0]
        assert sent["messages"] == sent["passes"] > 5
        assert sent["pickles"] == 0

    def test_an_evicted_prefix_comes_back_from_host_memory(self, engine, oracle):
        turn = (prompt(400), {"max_tokens": 12, "ignore_eos": True}, 0)
        first = engine.run(calls.generate, turn)
        for seed in (1, 2):
            engine.run(calls.generate, (prompt(400, seed), {"max_tokens": 1}, 0))
        before = engine.run(calls.metric, "vllm:external_prefix_cache_hits")
        assert engine.run(calls.generate, turn) == first == [oracle.greedy(prompt(400), 12)]
        assert engine.run(calls.metric, "vllm:external_prefix_cache_hits") - before >= 320

    def test_a_structured_request_closes_its_reasoning_and_never_stops_in_it(self, engine, model):
        tokenizer = AutoTokenizer.from_pretrained(model)
        schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
        # The sample model never writes its end token, so capitals stand in for it.
        options = {
            "temperature": 1,
            "max_tokens": 80,
            "stop_token_ids": tokenizer.encode(string.ascii_uppercase),
            "grammar": {"json": schema | {"additionalProperties": False}},
        }
        requests = [(tokenizer.encode(f"{seed}<think>"), options | {"seed": seed}, seed) for seed in range(4)]
        for answer in engine.run(calls.generate, *requests):
            _reasoning, closed, content = tokenizer.decode(answer[:-1]).partition("</think>")
            assert closed
            assert json.loads(content) in ({"ok": True}, {"ok": False})

    @pytest.mark.long
    def test_requests_that_overflow_the_pool_are_preempted_and_resume(self, engine, oracle):
        prompts = [prompt(120, seed) for seed in range(4)]
        requests = [(each, {"max_tokens": 100, "ignore_eos": True}, 8 * at) for at, each in enumerate(prompts)]
        assert engine.run(calls.generate, *requests) == [oracle.greedy(each, 100) for each in prompts]
        assert engine.run(calls.metric, "vllm:num_preemptions") > 0


def largest_z_score(engine, oracle, samples):
    """Measure how far sampled tokens are from the model's own distribution, which sampling without drafts follows.

    Each position in a step gets a z-score of its tokens' total log-probability. Return the largest in magnitude.
    """
    scores = [[] for _ in range(6)]
    for seed in range(samples):
        options = {"temperature": 1, "seed": seed, "max_tokens": 120, "ignore_eos": True}
        steps = engine.run(calls.stream, prompt(2, seed), options)
        tokens = torch.tensor([*prompt(2, seed), *(token for step in steps for token in step)])
        with torch.no_grad():
            logs = oracle.model(tokens[None]).logits[0, 1:-1].log_softmax(-1)
        mean = (logs.exp() * logs).sum(-1)
        variance = (logs.exp() * logs**2).sum(-1) - mean**2
        drawn = logs.gather(1, tokens[2:, None])[:, 0] - mean
        places = [place for step in steps for place in range(len(step))]
        for place, pair in zip(places, torch.stack([drawn, variance], 1), strict=True):
            scores[place].append(pair)
    totals = [torch.stack(pairs).sum(0) for pairs in scores]
    z_scores = [(drawn / variance.sqrt()).item() for drawn, variance in totals]
    print("\nz-scores by place:", [f"{z:.1f} of {len(pairs)}" for z, pairs in zip(z_scores, scores, strict=True)])
    return max(map(abs, z_scores))


@pytest.mark.long
def test_sampled_tokens_follow_the_model_and_a_broken_rule_is_caught(model, oracle, tmp_path):
    # A drafter as good as the model would hide a broken rule, so this one is too sure of itself.
    weights = load_file((model := shutil.copytree(model, tmp_path / "glm")) / "model.safetensors")
    weights["model.layers.8.shared_head.norm.weight"] *= 1.7
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with start(model, (4, 4), pipespec=True) as engine:
        engine.run(calls.always_speculate)
        assert largest_z_score(engine, oracle, 8) < 3.3
        engine.run(calls.on_ranks, calls.misalign_draft_logits)
        assert largest_z_score(engine, oracle, 8) > 3.3


@pytest.mark.long
@pytest.mark.parametrize(
    ("tp", "split", "mtp"), [(1, (8,), 2), (1, (4, 4), 1), (1, (2, 2, 2, 2), 2), (1, (3, 3, 2), 3), (2, (4, 4), 2)]
)
def test_other_layouts_with_everything_on(model, oracle, tp, split, mtp):
    with start(model, split, tp=tp, mtp=mtp, pipespec=True, host_cache_tokens=2048) as engine:
        check_traffic(engine, oracle)
        assert min(engine.run(calls.chunk_outcomes)[outcome] for outcome in ("stood", "dropped")) > 0


@pytest.mark.long
@pytest.mark.parametrize(("tp", "split"), [(1, (4, 4)), (1, (2, 2, 2, 2)), (2, (4, 4))])
def test_with_everything_off_the_tokens_are_the_same(model, oracle, tp, split):
    with start(model, split, STOCK_SCHEDULER, tp=tp) as engine:
        check_traffic(engine, oracle)
