"""A whole last stage on our plugin and on stock vLLM, one after the other, each in a process of its own."""

import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table
from rich.text import Text

from placement.memory import GIB
from placement.plan import DraftWeights, Layout, Stage
from rigserve.bench.processes import in_own_processes
from rigserve.bench.results import Row
from rigserve.bench.stage_engine import StageEngine

LAYERS = 12
_CONTEXT, _DECODE_PROMPT, _PREFILL_PROMPT, _LONG_PROMPT = 524288, 4096, 32768, 519000
_DECODES = {"Decode step, 1 stream": 1, "Decode step, 8 streams": 8}
_KERNELS_SHOWN = 16


class Side(NamedTuple):
    times_us: dict[str, float]
    nbytes: dict[str, float]
    profiles: dict[str, list[dict[str, Any]]]
    memory: dict[str, float]


def measure(draft_weights: DraftWeights, memory: bool, profile: bool) -> tuple[list[Row], dict[str, Any]]:
    """The rows, and what else was asked for."""
    stage = Stage(gpu="local", layers=LAYERS, kv_cache="int8", kernels="portable")
    layout = Layout(tp=1, stages=(stage,), context=_CONTEXT, mtp=2, draft_weights=draft_weights)
    ours, stock = _in_own_process(layout, True, memory, profile), Side({}, {}, {}, {})
    if torch.cuda.get_device_capability()[0] >= 9:
        stock = _in_own_process(layout, False, False, profile)
    rows = [
        Row(work, us, "stock vLLM", stock.times_us.get(work), ours.nbytes[work]) for work, us in ours.times_us.items()
    ]
    extras: dict[str, Any] = {"draft_weights": draft_weights}
    if memory:
        extras["memory"] = ours.memory
    if profile:
        extras["profiles"] = {"ours": ours.profiles, "stock": stock.profiles}
    return rows, extras


def extra_tables(extras: dict[str, Any]) -> Iterator[Table | str]:
    for side, profiles in extras.get("profiles", {}).items():
        for work, kernels in profiles.items():
            table = Table("Kernel", "Launches", "µs", box=box.SIMPLE_HEAD, title=f"{work}, {side}")
            for each in kernels[:_KERNELS_SHOWN]:
                table.add_row(Text(each["kernel"][:60]), f"{each['launches']:.0f}", f"{each['us']:.0f}")
            table.add_row("All", *(f"{sum(each[key] for each in kernels):.0f}" for key in ("launches", "us")))
            yield table
    if memory := extras.get("memory"):
        yield (
            "A prompt of {prompt_tokens:,} tokens took {prompt_s:.0f} s. Memory peaked at {peak_gib:.2f} GiB, and the "
            "planner says {planned_gib:.2f}. Loading held {loading_overhead_gib:.2f} GiB beyond the weights."
        ).format(**memory)


def _in_own_process(layout: Layout, ours: bool, memory: bool, profile: bool) -> Side:
    return in_own_processes(partial(_measure_one, ours=ours, memory=memory, profile=profile), [layout])[0]


def _measure_one(layout: Layout, ours: bool, memory: bool, profile: bool) -> Side:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to standard output, which `--json` owns.
    with tempfile.TemporaryDirectory() as folder:
        engine, side = StageEngine(folder, layout, ours), Side({}, {}, {}, {})
        from rigserve.bench.stage_model import RandomLoader, bytes_read, planned_memory

        engine.decode_us(1, _DECODE_PROMPT)
        engine.prefill_us(_PREFILL_PROMPT)  # The first long prompt compiles kernels.
        for work, streams in _DECODES.items():
            side.times_us[work] = engine.decode_us(streams, _DECODE_PROMPT)
            side.nbytes[work] = bytes_read(layout, streams, layout.mtp + 1)
        work, chunk = f"Prefill, {_PREFILL_PROMPT:,} tokens", layout.max_batched_tokens
        side.times_us[work] = statistics.median(engine.prefill_us(_PREFILL_PROMPT) for _ in range(3))
        side.nbytes[work] = bytes_read(layout, 1, chunk) * _PREFILL_PROMPT / chunk
        if memory:
            seconds = engine.prefill_us(_LONG_PROMPT) / 1e6
            free, total = torch.cuda.mem_get_info()
            outside_torch = total - free - torch.cuda.memory_reserved()
            side.memory.update(
                prompt_tokens=_LONG_PROMPT,
                prompt_s=seconds,
                peak_gib=(outside_torch + torch.cuda.max_memory_reserved()) / GIB,
                planned_gib=planned_memory(layout).need(layout.context) / GIB,
                loading_overhead_gib=RandomLoader.overhead_bytes / GIB,
            )
        if profile:  # Last, since the profiler leaves launches slower.
            side.profiles.update({work: engine.profile(streams, _DECODE_PROMPT) for work, streams in _DECODES.items()})
        return side
