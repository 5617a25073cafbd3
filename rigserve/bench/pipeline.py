"""This benchmark compares our scheduler and PipeSpec with vLLM's scheduler and MTP.

It runs the real engine with four CPU stages, each paced to take as long as a card would (see `paced_worker`).
"""

import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Table

from rigserve.bench.cpu_engine import STOCK_SCHEDULER, CpuEngine
from rigserve.placement.plan import Layout, Stage
from rigserve.report.rows import tabulate

STAGES, DRAFTS, STREAMS = 4, 2, 8
_ACCEPTED = (2, 1, 2, 0, 2, 1, 2, 0, 2, 1)
"""Successive steps accept this many draft tokens, 1.3 of two on average.

Half of the steps accept both, and two thirds of those accept their speculative chunk too.
"""
_WARM_UP_OUTPUTS = 3
_SLACK = 16


class Case(NamedTuple):
    streams: int
    tokens: int
    staggered: bool = False


CASES = {
    "one_stream": Case(1, 104),
    "eight_streams": Case(STREAMS, 30),
    "eight_staggered": Case(STREAMS, 30, staggered=True),
}


class Run(NamedTuple):
    tokens: list[list[int]]
    tok_s: float
    yields: list[int]
    """This lists how many tokens each timed step produced."""
    overrun: float


def _right_drafts(doubled: bool) -> Iterator[int]:
    """Yield how many draft tokens in a row are right in each step. `doubled` means that steps have a chunk B."""
    b_first_right, second = cycle((True, True, False)), cycle(_ACCEPTED)
    for accepted in cycle(_ACCEPTED):
        yield DRAFTS + 1 + next(second) if doubled and accepted == DRAFTS and next(b_first_right) else accepted


def _script(truth: list[int], doubled: bool) -> list[int]:
    """Return the drafter's script: the true tokens, with a wrong one where each step ends. The prompt is one token."""
    script, position = list(truth), 1
    for right in _right_drafts(doubled):
        position += right + 1
        if position >= len(script):
            break
        script[position] ^= 1
    return script


def _run(engine: Any, case: Case, scale: float, script: list[list[int]]) -> Run:
    from vllm import SamplingParams

    engine.collective_rpc("pace", args=(scale, script))
    waiting = list(range(case.streams))
    outputs: list[list[tuple[float, list[int]]]] = [[] for _ in waiting]
    while waiting or engine.has_unfinished_requests():
        # Each call schedules one step, so staggered requests start evenly spread over the stages.
        for _ in range(min(case.streams // STAGES if case.staggered else case.streams, len(waiting))):
            options = SamplingParams(temperature=0, max_tokens=case.tokens, ignore_eos=True)
            stream = waiting.pop()
            engine.add_request(str(stream), {"prompt_token_ids": [stream]}, options)
        for output in engine.step():
            outputs[int(output.request_id)].append((time.perf_counter(), list(output.outputs[0].token_ids)))
    # The first steps fill the pipeline, and the last is cut short by `max_tokens`.
    timed = [stream[_WARM_UP_OUTPUTS - 1 : -1] for stream in outputs]
    return Run(
        [stream[-1][1] for stream in outputs],
        sum((len(steps[-1][1]) - len(steps[0][1])) / (steps[-1][0] - steps[0][0]) for steps in timed) * scale,
        [len(after) - len(before) for steps in timed for (_, before), (_, after) in pairwise(steps)],
        max(engine.collective_rpc("overrun")),
    )


def _greedy(model: Path, count: int) -> list[list[int]]:
    """Return each prompt followed by the `count` tokens that transformers generates for it."""
    import torch
    from transformers import AutoModelForCausalLM

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    reference.generation_config.eos_token_id = None
    prompts = torch.arange(STREAMS)[:, None]
    tokens = reference.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=count, do_sample=False)
    return list(tokens.tolist())


def _run_cases(model: Path, truths: list[list[int]], scale: float, ours: bool, deep: bool) -> dict[str, Run]:
    """Run every case on one engine, with our scheduler or with vLLM's."""
    stages = (Stage(gpu="cpu", layers=1),) * STAGES
    layout = Layout(tp=1, stages=stages, context=256, max_seqs=STREAMS, mtp=DRAFTS, pipespec=ours, context_drafts=deep)
    flags = ["--worker-cls=rigserve.bench.paced_worker.PacedWorker", *([] if ours else [STOCK_SCHEDULER])]
    with CpuEngine(model, layout, *flags) as engine:
        scripts = {doubled: [_script(truth, doubled) for truth in truths] for doubled in (False, True)}
        engine.run(_run, Case(1, 16), 1e-3, scripts[ours])  # The interpreter's first run of a kernel is slow.
        return {
            name: engine.run(_run, case, scale, scripts[ours and case.streams == 1]) for name, case in CASES.items()
        }


def _figures(run: Run) -> dict[str, float]:
    """Summarise a run. `accepted` is draft tokens per chunk, and `stood` is the share of steps that accepted a B."""
    second_chunks = [count - DRAFTS - 1 for count in run.yields if count > DRAFTS + 1]
    chunks = [min(count, DRAFTS + 1) for count in run.yields] + second_chunks
    return {
        "tok_s": round(run.tok_s, 1),
        "accepted": round(sum(chunks) / len(chunks) - 1, 2),
        "stood": round(len(second_chunks) / len(run.yields), 2),
        "overrun": round(run.overrun, 3),
    }


def measure(scale: float, context_drafts: bool = False) -> dict[str, Any]:
    """Run both schedulers `scale` times slower than the rig, and return the report."""
    from rigserve.checkpoint.sample.model import write_sample

    with tempfile.TemporaryDirectory() as folder:
        write_sample(model := Path(folder, "model"), layers=STAGES, real_attention=False, seed=0)
        truths = _greedy(model, max(case.tokens for case in CASES.values()) + _SLACK)
        stock, ours = (_run_cases(model, truths, scale, side, side and context_drafts) for side in (False, True))
    equal = all(
        side[name].tokens == [truth[1 : 1 + case.tokens] for truth in truths[: case.streams]]
        for side in (stock, ours)
        for name, case in CASES.items()
    )
    return {"tokens_equal": equal, "scale": scale} | {
        name: {
            "speedup": round(ours[name].tok_s / stock[name].tok_s, 3),
            "ours": _figures(ours[name]),
            "stock": _figures(stock[name]),
        }
        for name in CASES
    }


def as_table(report: dict[str, Any]) -> Table:
    caption, rows = f"Tokens {'equal' if report['tokens_equal'] else 'DIFFER from'} transformers'.", []
    for name in CASES:
        stock, ours = report[name]["stock"], report[name]["ours"]
        late = max(stock["overrun"], ours["overrun"])
        rows.append((name.replace("_", " "), stock["tok_s"], ours["tok_s"], report[name]["speedup"], f"{late:.1%}"))
    columns = ("Load", ">vLLM, tok/s", ">Ours, tok/s", ">Speed-up", ">CPU late by")
    return tabulate(columns, rows, title="Paced figures, not rig measurements", caption=caption)
