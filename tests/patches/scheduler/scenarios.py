"""These scenarios run on `Rig`, in a process on vLLM's CPU platform.

Each takes the model's folder, and either makes its own checks or returns figures.
"""

import random
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path
from unittest import mock

from rigserve.bench.cpu_engine import STOCK_SCHEDULER, cpu_launch, engine_config
from rigserve.placement.cost.speed import PipelineLoad, Work
from rigserve.placement.plan import Layout, Stage
from scripts.published import PUBLISHED, pipeline_of


@cache
def _config(model, stages, drafts, context=512, batched=96, stock=False, deep=False):
    stages = [Stage(gpu="cpu", layers=1)] * (stages - 1) + [Stage(gpu="cpu", layers=9 - stages)]
    layout = Layout(tp=1, stages=stages, context=context, max_batched_tokens=batched, mtp=drafts, pipespec=True)
    layout = layout.model_copy(update={"context_drafts": deep})
    flags = ["--skip-tokenizer-init", "--reasoning-parser=", f'--hf-overrides={{"max_position_embeddings": {context}}}']
    return engine_config(cpu_launch(Path(model), layout), flags + [STOCK_SCHEDULER] * stock)


def _rig(config, *args, **kwargs):
    from tests.patches.scheduler.rig import Rig

    return Rig(config, *args, **kwargs)


def random_life(model, stages, drafts, seed, deep=False):
    """Add, abort and preempt requests at random, most often while they speculate, and count what happened.

    With `deep`, context drafts are on, the text repeats itself, and some requests have a grammar.
    """
    config = _config(model, stages, drafts, deep=deep)
    from rigserve.patches.pipespec.chunks import is_double
    from tests.patches.scheduler.deep_ranks import DeepRanks, HistoryGrammar
    from tests.patches.scheduler.rig import Ranks, continuation

    rig = _rig(config, pages=10, ranks=DeepRanks if deep else Ranks)
    random.seed(seed)
    wanted, aborted, texts, seen = {}, set(), [[7]], Counter()

    def arrive():
        # Most prompts carry an earlier answer on, and so hit the pages that it filled.
        prompt = random.choice(texts)[: random.choice([70, 200, 490])] + [random.randrange(251)] * random.randint(1, 9)
        answer = continuation(prompt, min(random.choice([1, 2, 9, 40, 150, 400]), 512 - len(prompt)), rig.ranks.text)
        stops = random.choices(answer, k=random.random() < 0.3)
        name = str(len(wanted))
        rig.add(
            name,
            prompt,
            random.choice([len(answer), 600]) if len(prompt + answer) == 512 else len(answer),
            stop_token_ids=stops,
            grammar=HistoryGrammar(prompt) if deep and random.random() < 0.3 else None,
        )
        wanted[name] = answer[: answer.index(stops[0]) + 1] if stops else answer
        texts.append(prompt + wanted[name])

    for _ in range(2500):
        between = any(hasattr(step, "chunk") if deep else is_double(step, drafts) for _, step, _ in rig.in_flight)
        chance, live = random.random() / (3 if between else 1), list(rig.scheduler.requests)
        if chance < 0.004 or not live:
            for _ in range(random.choice([1, 1, 1, 4])):
                arrive()
            seen["arrivals between"] += between
        elif chance < 0.007:
            # A stop string is found by the front end, which then aborts.
            aborted.add(name := random.choice(live))
            rig.abort(name)
            seen["aborts between"] += between
        elif chance < 0.009:
            seen["preemptions between"] += between and rig.scheduler.reset_prefix_cache(reset_running_requests=True)
        rig.tick()
    rig.run_until(lambda: not rig.busy)

    for name, answer in wanted.items():
        assert rig.outputs[name] == (answer[: len(rig.outputs[name])] if name in aborted else answer), name
    assert rig.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == 9, "pages leaked"
    assert not rig.ranks.sequences
    seen.update("stood" if accepted else "dropped" for accepted in rig.ranks.outcomes)
    seen["hits"] = sum(new.num_computed_tokens > 0 for step in rig.steps for new in step.scheduled_new_reqs)
    seen["preemptions"] = sum(len(step.preempted_req_ids) for step in rig.steps)
    return seen + getattr(rig.ranks, "seen", Counter())


def chunks_in_flight(model, streams):
    """Return the most chunks in flight at once, in all and for each request, and the widths, as requests copy text."""
    config = _config(model, 4, 2, context=1024, deep=True)
    from tests.patches.scheduler.deep_ranks import DeepRanks

    rig, most, widths = _rig(config, pages=100, ranks=DeepRanks), Counter(), set()
    rig.ranks.text = lambda digest, position: position % 97
    for name in range(streams):
        rig.add(str(name), [position % 97 for position in range(200)], 800)
    while len(rig.scheduler.requests) == streams:
        rig.tick()
        chunks = [step.chunk for _, step, _ in rig.in_flight if hasattr(step, "chunk")]
        most |= Counter([chunk.req_id for chunk in chunks] + ["all"] * len(chunks))
        widths |= {len(chunk.tokens) for chunk in chunks}
    return dict(most), widths


def steps_with_nothing_to_copy(model, streams, deep):
    """Return the size of every step, for requests whose text never repeats."""
    rig = _rig(_config(model, 4, 2, deep=deep), pages=100)
    random.seed(0)
    for name in range(streams):
        rig.add(str(name), [name], 300)
    rig.run_until(lambda: not rig.busy)
    return [step.num_scheduled_tokens for step in rig.steps]


def groups_as_requests_come_and_go(model, stages):
    """Return, for each number of requests, the batch sizes in one round of steps."""
    rig, rounds = _rig(_config(model, stages, 2), pages=100), []

    def record_round(count):
        begun = len(rig.steps)
        rig.run_until(lambda: len(rig.steps) > begun + 5 * stages)
        rounds.append((count, [len(step.num_scheduled_tokens) for step in rig.steps[-stages:]]))

    for name in range(8):
        rig.add(str(name), [name], 500)
    record_round(8)
    for count in (7, 5, 3, 2):
        # Those that share the latest step leave first, which is the worst case.
        latest = [name for step in reversed(rig.steps) for name in step.num_scheduled_tokens]
        for name in [name for name in dict.fromkeys(latest) if name in rig.scheduler.requests][: rounds[-1][0] - count]:
            rig.abort(name)
        record_round(count)
    for name in range(8, 12):
        rig.add(str(name), [name], 500)
    record_round(6)
    return rounds


def speculation_by_text(model):
    """Count the double steps in 150 steps: as drafts turn bad, while they stay bad, and once they are good again."""
    right = [False]
    rig = _rig(_config(model, 4, 2, context=4096), pages=100, right=lambda: right[0])
    rig.add("lone", [1], 4000)

    def chunks_in(steps):
        before, tokens = len(rig.ranks.outcomes), len(rig.times["lone"])
        rig.run_until(lambda: len(rig.times["lone"]) >= tokens + steps)
        return len(rig.ranks.outcomes) - before

    counts = [chunks_in(150), chunks_in(150)]
    right[0] = True
    chunks_in(170)
    return [*counts, chunks_in(150)]


def warnings_by_acceptance(model, share):
    rig = _rig(_config(model, 4, 2, context=4096), pages=100, right=lambda: random.random() < share)
    from rigserve.patches.scheduler.acceptance import WINDOW_STEPS, logger

    random.seed(0)
    rig.add("lone", [1], 4000)
    with mock.patch.object(logger, "warning") as warn:
        rig.run_until(lambda: len(rig.times["lone"]) > 2 * WINDOW_STEPS + 10)
    return [text % tuple(values) for (text, *values), _ in warn.call_args_list]


def long_prompt(model, layout_name, stock, neighbour):
    """Prefill a 64K prompt, with stage times from the cost model that is fitted to the published rigs.

    Return its time to first token, the longest wait of a decoding neighbour, and the longest wait for a first token
    of short requests that arrive meanwhile.
    """
    cards = pipeline_of(next(layout for layout in PUBLISHED["layouts"] if layout["name"] == layout_name))

    def stage_seconds(step):
        request, tokens = rig.scheduler.requests.get("long"), max(step.total_num_scheduled_tokens, 1)
        work = Work(1, tokens, request.num_computed_tokens if request else 2048, prefill=tokens > 24, heavy=True)
        return [sum(terms) for terms in cards.stage_terms(PipelineLoad(work, 1, tokens))]

    config = _config(model, len(cards.groups), 2, context=70_000, batched=2048, stock=stock)
    rig = _rig(config, pages=1400, stage_seconds=stage_seconds)
    if neighbour == "decoding":
        rig.add("neighbour", [1], 5000)
        rig.run_until(lambda: len(rig.times["neighbour"]) > 5)
    begun, waits = rig.now, [0]
    rig.add("long", [2] * 65_536, 1)
    while neighbour == "arriving" and not rig.outputs["long"]:
        # It arrives just after the queue has been refilled, so it waits the longest.
        rig.run_until(lambda pause=rig.now + 6: not rig.busy or (rig.now > pause and not rig.can_schedule))
        arrived, name = rig.now, f"short {len(waits)}"
        rig.add(name, [len(waits)] * 100, 1)
        rig.run_until(lambda name=name: rig.outputs[name])
        waits.append(rig.now - arrived)
    rig.run_until(lambda: rig.outputs["long"])
    gaps = [after - before for before, after in pairwise([*rig.times.get("neighbour", ()), rig.now])]
    return {"first_token_s": rig.times["long"][0] - begun, "gap_s": max(gaps, default=0), "short_s": max(waits)}
