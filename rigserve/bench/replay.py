"""This benchmark replays real text on the paced engine, with context drafts and with vLLM's scheduler and MTP."""

import json
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Table

from rigserve.bench.cpu_engine import STOCK_SCHEDULER, CpuEngine
from rigserve.bench.pipeline import DRAFTS, STAGES
from rigserve.bench.traces import Trace, copied, mtp_script, read_texts, tokenize
from rigserve.common.errors import UserError
from rigserve.placement.plan import BLOCK_TOKENS, Layout, Stage
from rigserve.report.rows import tabulate

_SLACK = 128
_TOOL_CALL = {"begin": "<bench_call>", "content": {"type": "any_text"}, "end": "</bench_call>"}
_TOOLS = {"type": "structural_tag", "format": {"type": "triggered_tags", "triggers": ["<bench_"], "tags": [_TOOL_CALL]}}
"""This grammar allows any text until a tool call begins, as that of a request with `tool_choice: auto` does."""


class Timed(NamedTuple):
    answers: list[list[int]]
    tokens: int
    seconds: float
    overrun: float


def _write_model(folder: Path, tokenizer: Any) -> None:
    """Write a sample model that has the tokenizer's vocabulary."""
    import torch
    from safetensors.torch import load_file, save_file

    from rigserve.checkpoint.sample.model import write_sample

    write_sample(sample := folder.with_name("sample"), layers=STAGES, real_attention=False, seed=0)
    tokenizer.save_pretrained(folder)
    weights, config = load_file(sample / "model.safetensors"), json.loads((sample / "config.json").read_text())
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = weights[name][torch.arange(len(tokenizer)) % len(weights[name])]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))


def _replay(engine: Any, traces: list[Trace], scripts: list[list[int]], scale: float, tools: bool) -> Timed:
    """Run the traces at once. The time counts while all of them decode: from the last to start to the first to end."""
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    texts = [[*trace.prompt, *trace.answer] for trace in traces]
    width = max(map(len, texts)) + _SLACK
    padded = ([row + [0] * (width - len(row)) for row in rows] for rows in (texts, scripts))
    engine.collective_rpc("replay", args=(scale, *padded))
    for number, trace in enumerate(traces):
        grammar = StructuredOutputsParams(structural_tag=json.dumps(_TOOLS)) if tools else None
        options = SamplingParams(
            temperature=0, max_tokens=len(trace.answer), ignore_eos=True, structured_outputs=grammar
        )
        engine.add_request(f"{number}-", {"prompt_token_ids": trace.prompt}, options)
    answers: list[list[int]] = [[] for _ in traces]
    marks, ended = [], False
    while engine.has_unfinished_requests():
        outputs = engine.step()
        for output in outputs:
            answers[int(output.request_id[:-1])] = list(output.outputs[0].token_ids)
        if outputs and all(answers) and not ended:
            marks.append((sum(map(len, answers)), time.perf_counter()))
        ended |= any(output.finished for output in outputs)
    (tokens_before, began), (tokens_after, now) = (marks[0], marks[-1]) if marks else ((0, 0.0),) * 2
    return Timed(answers, tokens_after - tokens_before, (now - began) / scale, max(engine.collective_rpc("overrun")))


def _run_side(model: Path, groups: list[list[Trace]], scale: float, tools: bool, ours: bool) -> dict[str, Any]:
    """Replay every group of traces on one engine, with context drafts or with vLLM's scheduler."""
    context = max(len(trace.prompt) + len(trace.answer) for group in groups for trace in group) + _SLACK
    stages = (Stage(gpu="cpu", layers=1),) * STAGES
    layout = Layout(tp=1, stages=stages, context=context, mtp=DRAFTS, pipespec=ours, context_drafts=ours)
    flags = [
        "--worker-cls=rigserve.bench.trace_worker.TraceWorker",
        "--reasoning-parser=",
        f"--num-gpu-blocks-override={len(groups[0]) * (context // BLOCK_TOKENS + 2) + 1}",
        *([] if ours else [STOCK_SCHEDULER]),
    ]
    with CpuEngine(model, layout, *flags) as engine:
        # The interpreter's first run of a kernel is slow. The text repeats, so that chunks run too.
        warm_up = Trace([*range(100, 124)], [*range(100, 124)] * 2)
        engine.run(_replay, [warm_up], [mtp_script(warm_up, 0)], 1e-3, tools)
        before = engine.run(_totals)
        runs = [
            engine.run(_replay, group, [mtp_script(trace, len(trace.prompt)) for trace in group], scale, tools)
            for group in groups
        ]
        counts = {name: count - before[name] for name, count in engine.run(_totals).items() if "context" in name}
    if not (seconds := sum(run.seconds for run in runs)):
        raise UserError("no two answers were ever decoded at once; use longer answers, or --streams 1")
    return counts | {
        "tok_s": round(sum(run.tokens for run in runs) / seconds, 1),
        "overrun": round(max(run.overrun for run in runs), 3),
        "equal": [run.answers for run in runs] == [[trace.answer for trace in group] for group in groups],
    }


def _totals(engine: Any) -> dict[str, float]:
    return dict(engine.collective_rpc("activity_totals")[-1])


def measure(path: Path, tokenizer_model: str, scale: float, streams: int, tools: bool) -> dict[str, Any]:
    """Replay the file's traces on both sides, `streams` at a time, and return the report."""
    texts = read_texts(path)
    if len(texts) < streams:
        raise UserError(f"--streams {streams} needs that many traces, and {path} has {len(texts)}")
    from transformers import AutoTokenizer

    from rigserve.models import fetch_model

    tokenizer = AutoTokenizer.from_pretrained(fetch_model(tokenizer_model))
    traces = tokenize(texts, lambda text: tokenizer.encode(text, split_special_tokens=True, verbose=False))
    groups = [traces[first : first + streams] for first in range(0, len(traces) - streams + 1, streams)]
    with tempfile.TemporaryDirectory() as folder:
        _write_model(model := Path(folder, "model"), tokenizer)
        stock, ours = (_run_side(model, groups, scale, tools, side) for side in (False, True))
    inside = [each for trace in traces for each in copied([*trace.prompt, *trace.answer])[len(trace.prompt) :]]
    return {
        "tokens_equal": all([stock.pop("equal"), ours.pop("equal")]),
        "scale": scale,
        "trace": {
            "speedup": round(ours["tok_s"] / stock["tok_s"], 3),
            "ours": ours,
            "stock": stock,
            "tokens": len(inside),
            "copied": round(sum(inside) / len(inside), 3),
        },
    }


def as_table(report: dict[str, Any]) -> Table:
    trace = report["trace"]
    stock, ours = trace["stock"], trace["ours"]
    late = max(stock["overrun"], ours["overrun"])
    row = (trace["tokens"], f"{trace['copied']:.0%}", stock["tok_s"], ours["tok_s"], trace["speedup"], f"{late:.1%}")
    columns = (">Tokens", ">Copied", ">vLLM, tok/s", ">Ours, tok/s", ">Speed-up", ">CPU late by")
    caption = f"Tokens {'equal' if report['tokens_equal'] else 'DIFFER from'} the trace's."
    return tabulate(columns, [row], title="Paced figures, not rig measurements", caption=caption)
