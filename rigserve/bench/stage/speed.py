"""Time a whole last stage on our plugin and then on stock vLLM, each in a process of its own."""

import os
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from rich.table import Table

from rigserve.bench.ampere import run_as_ampere
from rigserve.bench.processes import in_own_processes
from rigserve.bench.stage.config import bytes_read, flash_stage_config, planned_memory, stage_config
from rigserve.bench.stage.engine import Engine, StageEngine, engine_config, one_card_launch, set_environment
from rigserve.cluster.host.toolkit import stock_problem
from rigserve.patches.tuning.timing import KernelTiming, bandwidth_gb_s
from rigserve.placement.cost.memory import GIB
from rigserve.placement.hardware.cards import GpuSpec
from rigserve.placement.models.families.glm5_flash import Glm5Flash
from rigserve.placement.plan import BLOCK_TOKENS, DraftWeights, Layout, Stage
from rigserve.report.rows import tabulate

LAYERS, FLASH_LAYERS = 12, 8
_CONTEXT, _DECODE_PROMPT, _PREFILL_PROMPT, _LONG_PROMPT = 524288, 4096, 32768, 519000
_DECODES = {"Decode step, 1 stream": 1, "Decode step, 8 streams": 8}
_CHUNKS = {f"Chunk of {width} token{'s' * (width > 1)}": width for width in (1, 2, 3, 4, 6, 8, 10, 12, 16)}
_PREFILL = f"Prefill, {_PREFILL_PROMPT:,} tokens"
_PROFILES_SHOWN, _KERNELS_SHOWN = (*_DECODES, _PREFILL, "Chunk of 16 tokens"), 16


class Side(NamedTuple):
    """A side holds the measurements of one engine: ours or stock vLLM."""

    times_us: dict[str, float]
    nbytes: dict[str, float]
    profiles: dict[str, list[dict[str, Any]]]
    memory: dict[str, float]


def workload(model: str, draft_weights: DraftWeights) -> tuple[dict[str, Any], Layout, Layout]:
    """Return the stage's `config.json`, our layout, and the layout from which stock vLLM gets its flags."""
    if model == Glm5Flash.NAME:
        stage = Stage(gpu="local", layers=FLASH_LAYERS, kv_cache="bf16", kernels="portable")
        ours = Layout(family=model, tp=1, stages=(stage,), context=_CONTEXT, mtp=3, draft_weights=draft_weights)
        stock = stage.model_copy(update={"kernels": "stock"})
        return (
            flash_stage_config(FLASH_LAYERS),
            ours,
            ours.model_copy(update={"stages": (stock,), "draft_weights": "bf16"}),
        )
    stage = Stage(gpu="local", layers=LAYERS, kv_cache="int8", kernels="portable")
    layout = Layout(tp=1, stages=(stage,), context=_CONTEXT, mtp=2, draft_weights=draft_weights)
    return stage_config(LAYERS), layout.model_copy(update={"pipespec": True, "context_drafts": True}), layout


def measure(
    model: str, draft_weights: DraftWeights, memory: bool, profile: bool, as_ampere: bool
) -> tuple[list[KernelTiming], dict[str, Any]]:
    """Return the timings, the card's own times, and the memory figures and profiles if they were asked for.

    Only our side runs as Ampere, because stock vLLM cannot.
    """
    config, our_layout, layout = workload(model, draft_weights)
    ours = _in_own_process(config, our_layout, "ours", memory, as_ampere)
    stock = defaults = Side({}, {}, {}, {})
    card = torch.cuda.get_device_properties()
    problem = stock_problem(
        GpuSpec(name="local", memory_mib=card.total_memory >> 20, sm=10 * card.major + card.minor), os.environ
    )
    extras: dict[str, Any] = {"model": model, "draft_weights": draft_weights, "stock_problem": problem}
    if not problem:
        stock = _in_own_process(config, layout, "stock")
        try:
            defaults = _in_own_process(config, layout, "defaults")
        except RuntimeError as error:  # vLLM's own choices may need a package or a download that this host lacks.
            extras["defaults_problem"] = str(error)
    rows = [
        KernelTiming(work, us, "stock vLLM", stock.times_us.get(work), ours.nbytes[work])
        for work, us in ours.times_us.items()
        if work not in _CHUNKS
    ]
    extras["card_times"] = list(_card_times(ours, stock, defaults, bandwidth_gb_s()))
    if memory:
        extras["memory"] = ours.memory
    if profile:
        shown = {work: kernels for work, kernels in ours.profiles.items() if work in _PROFILES_SHOWN}
        extras["profiles"] = {"ours": shown, "stock": stock.profiles}
    return rows, extras


def _card_times(ours: Side, stock: Side, defaults: Side, bandwidth: float) -> Iterator[dict[str, Any]]:
    """Yield each step's time beside the sum of its kernels' times, which the host's speed cannot change."""

    def total(side: Side, work: str, key: str) -> float | None:
        return sum(each[key] for each in side.profiles.get(work, ())) or None

    for work in ours.profiles:
        yield {
            "work": work,
            "step_us": ours.times_us[work],
            "launches": total(ours, work, "launches"),
            "kernels_us": total(ours, work, "us"),
            "floor_us": ours.nbytes[work] / bandwidth / 1e3,
            "stock_kernels_us": total(stock, work, "us"),
            "defaults_step_us": defaults.times_us.get(work),
            "defaults_kernels_us": total(defaults, work, "us"),
        }


def _figures(times: dict[str, Any], *keys: str) -> list[str]:
    return [f"{times[key]:,.0f}" if times[key] else "-" for key in keys]


def _ratio(times: dict[str, Any], key: str, over: str) -> str:
    return f"{times[key] / times[over]:.2f}" if times[key] and times[over] else "-"


def _card_table(times: list[dict[str, Any]]) -> Table:
    keys = ("step_us", "launches", "kernels_us", "floor_us")
    rows = [(each["work"], *_figures(each, *keys), _ratio(each, "kernels_us", "floor_us")) for each in times]
    columns = ("Work", ">Step, µs", ">Launches", ">Kernels, µs", ">Floor, µs", ">Over the floor")
    return tabulate(columns, rows, title="The card's time in our steps", caption="Kernel times need CUPTI.")


def _peer_table(times: list[dict[str, Any]]) -> Table:
    peers = ("stock_kernels_us", "defaults_kernels_us")
    rows = [
        (each["work"], *_figures(each, "kernels_us", *peers), *(_ratio(each, peer, "kernels_us") for peer in peers))
        for each in times
        if each["work"] not in _CHUNKS
    ]
    columns = ("Work", ">Ours, µs", ">Stock on Marlin", ">Stock's defaults", ">Speed-up", ">Over its defaults")
    return tabulate(columns, rows, title="Kernel time beside stock vLLM")


def extra_tables(extras: dict[str, Any]) -> Iterator[Table | str]:
    """Yield the tables and sentences that present the extras from `measure`."""
    if problem := extras.get("stock_problem"):
        yield f"Stock vLLM's kernels were not timed, because {problem}."
    if times := extras.get("card_times"):
        yield _card_table(times)
        yield _peer_table(times)
    if problem := extras.get("defaults_problem"):
        yield f"Stock vLLM did not run with its own defaults: {problem}"
    for side, profiles in extras.get("profiles", {}).items():
        for work, kernels in profiles.items():
            if not kernels:
                yield f"{work}, {side}: there is no profile, because CUPTI does not work on this card or driver."
                continue
            rows = [(each["kernel"][:60], round(each["launches"]), round(each["us"])) for each in kernels]
            total = ("All", *(round(sum(each[key] for each in kernels)) for key in ("launches", "us")))
            yield tabulate(("Kernel", ">Launches", ">µs"), [*rows[:_KERNELS_SHOWN], total], title=f"{work}, {side}")
    if memory := extras.get("memory"):
        yield (
            "A prompt of {prompt_tokens:,} tokens took {prompt_s:.0f} s. Memory peaked at {peak_gib:.2f} GiB, and the "
            "planner says {planned_gib:.2f}. Loading held {loading_overhead_gib:.2f} GiB beyond the weights."
        ).format(**memory)


def _in_own_process(
    config: dict[str, Any], layout: Layout, kind: Engine, memory: bool = False, as_ampere: bool = False
) -> Side:
    work = partial(_measure_one, config=config, kind=kind, memory=memory, as_ampere=as_ampere)
    return in_own_processes(work, [layout])[0]


def _measure_one(layout: Layout, config: dict[str, Any], kind: Engine, memory: bool, as_ampere: bool) -> Side:
    if as_ampere:
        run_as_ampere()
    planned = planned_memory(config, layout)
    token_bytes = planned.token_bytes * (2 if kind == "defaults" else 1)  # vLLM's default KV cache is BF16.
    pool = f"--kv-cache-memory-bytes={max((layout.context + 4 * BLOCK_TOKENS) * token_bytes, planned.cache_need)}"
    with tempfile.TemporaryDirectory() as folder:
        set_environment(launch := one_card_launch(folder, layout, 0.5), kind == "ours")
        engine = StageEngine(engine_config(launch, config, kind, [pool, "--no-enable-prefix-caching"]))
        from rigserve.bench.stage.random_loader import RandomLoader

        side = Side({}, {}, {}, {})
        engine.decode_us(1, _DECODE_PROMPT)
        engine.prefill_us(_PREFILL_PROMPT)  # Stock vLLM compiles kernels for its first long prompt.
        for work, streams in _DECODES.items():
            side.times_us[work] = engine.decode_us(streams, _DECODE_PROMPT)
            side.nbytes[work] = bytes_read(config, layout, streams, layout.mtp + 1, layout.mtp)
        chunk = layout.max_batched_tokens
        side.times_us[_PREFILL] = statistics.median(engine.prefill_us(_PREFILL_PROMPT) for _ in range(3))
        side.nbytes[_PREFILL] = bytes_read(config, layout, 1, chunk, 1) * _PREFILL_PROMPT / chunk
        chunks = _CHUNKS if layout.context_drafts else {}
        for work, width in chunks.items():
            side.times_us[work] = engine.chunk_us(width, _DECODE_PROMPT)
            side.nbytes[work] = bytes_read(config, layout, 1, width, layout.mtp)
        if memory:
            seconds = engine.prefill_us(_LONG_PROMPT) / 1e6
            free, total = torch.cuda.mem_get_info()
            outside_torch = total - free - torch.cuda.memory_reserved()
            side.memory.update(
                prompt_tokens=_LONG_PROMPT,
                prompt_s=seconds,
                peak_gib=(outside_torch + torch.cuda.max_memory_reserved()) / GIB,
                planned_gib=planned.need / GIB,
                loading_overhead_gib=RandomLoader.overhead_bytes / GIB,
            )
        # Profile last, because kernel launches stay slower once the profiler has run.
        side.profiles.update({work: engine.profile(streams, _DECODE_PROMPT) for work, streams in _DECODES.items()})
        side.profiles[_PREFILL] = engine.profile_prefill(_PREFILL_PROMPT)
        side.profiles.update({work: engine.profile_chunk(width, _DECODE_PROMPT) for work, width in chunks.items()})
        return side
