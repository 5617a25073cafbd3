"""Define `rigserve bench`, whose commands time rigserve's code beside the code that it replaces."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.console import Console

from rigserve.cli.common import AsJson, require_serve_extra
from rigserve.cli.demo import MODEL
from rigserve.common.errors import UserError
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.plan import DraftWeights
from rigserve.placement.tuning import tuning_file
from rigserve.placement.tuning.workload import kernel_shapes_of
from rigserve.report.rows import tabulate

if TYPE_CHECKING:
    from rigserve.patches.tuning.timing import KernelTiming

app = typer.Typer(no_args_is_help=True, help="Time rigserve beside the code that it replaces.", rich_markup_mode=None)

BenchModel = Literal["glm-5.3", "glm-5.3-flash"]
AsAmpere = Annotated[
    bool,
    typer.Option("--as-ampere", help="On a Hopper card, run the code that an sm_80 card such as a CMP 170HX would."),
]


@app.command()
def kernels(
    archs: Annotated[
        str | None, typer.Option("--compile", metavar="LIST", help="Only build, for cards such as sm_80,sm_120.")
    ] = None,
    tune: Annotated[bool, typer.Option("--tune", help="Find and store the best variants for this card.")] = False,
    tp: Annotated[int, typer.Option(min=1, max=8, help="The tensor-parallel (TP) size to tune for.")] = 2,
    model: Annotated[BenchModel, typer.Option(help="The model to tune for.")] = "glm-5.3",
    as_ampere: AsAmpere = False,
    as_json: AsJson = False,
) -> None:
    """Time attention, the indexer, projections and EXL3 experts beside FlashMLA, DeepGEMM and Marlin."""
    require_serve_extra()
    if tune and (archs is not None or tp not in (1, 2, 4, 8)):
        raise UserError("--tune cannot be used with --compile, and needs a --tp of 1, 2, 4 or 8")
    if model != "glm-5.3" and not tune:
        raise UserError("--model is for --tune; `rigserve bench stage --model` times another model's kernels")
    if archs is not None:
        _compile([arch.strip() for arch in archs.split(",")], as_json)
        return
    _require_card(need_gib=10, as_ampere=as_ampere)
    with redirect_stdout(sys.stderr):  # vLLM logs to standard output.
        rows, extras = _tune(model, tp) if tune else _time_kernels()
    _report(rows, extras, as_json)
    if tune and not as_json:
        print(f"Ranks on this model of card will use the fastest variants, stored in {extras['stored']}")


def _tune(model: str, tp: int) -> tuple[list["KernelTiming"], dict[str, Any]]:
    """Tune as a replica would for the model, with the planner's usual choices."""
    from rigserve.bench.stage.speed import workload
    from rigserve.cluster.host.installed import release
    from rigserve.patches.tuning import search

    layout = workload(model, "int8")[2].model_copy(update={"tp": tp, "draft_weights": "int8"})
    stage = layout.stages[0].model_copy(update={"kernels": "portable"})
    rows, path = search.tune(kernel_shapes_of(PRESETS[model], layout, stage), release())
    return rows, {"stored": str(path)}


def _time_kernels() -> tuple[list["KernelTiming"], dict[str, Any]]:
    import torch

    from rigserve.bench.kernels import measure
    from rigserve.patches.kernels import tuning

    tuning.active = tuning_file.load(torch.cuda.get_device_name())
    return list(measure()), {}


@app.command()
def stage(
    model: Annotated[BenchModel, typer.Option(help="The model whose stage to time.")] = "glm-5.3",
    draft_weights: Annotated[DraftWeights, typer.Option(help="The format of our drafter's weights.")] = "int8",
    memory: Annotated[bool, typer.Option("--memory", help="Also check the planner on a 519,000-token prompt.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Also list a decode step's kernels.")] = False,
    as_ampere: AsAmpere = False,
    as_json: AsJson = False,
) -> None:
    """Time one GPU's share of a last stage beside stock vLLM.

    For GLM-5.3 that is half of 12 layers, with its chunks of draft tokens. For GLM-5.3-Flash it is 8 whole layers.
    """
    require_serve_extra()
    _require_card(need_gib=62, as_ampere=as_ampere)
    from rigserve.bench.stage.speed import extra_tables, measure

    with redirect_stdout(sys.stderr):
        rows, extras = measure(model, draft_weights, memory, profile, as_ampere)
    _report(rows, extras, as_json)
    if not as_json:
        Console().print(*extra_tables(extras), sep="\n", markup=False)


@app.command()
def pool(
    last: Annotated[bool, typer.Option("--last", help="Check the last stage, which holds the drafter.")] = False,
    as_ampere: AsAmpere = False,
    as_json: AsJson = False,
) -> None:
    """Check the planner's KV cache size on a 20-layer stage of GLM-5.3, in the memory of a CMP 170HX."""
    require_serve_extra()
    _require_card(need_gib=62, as_ampere=as_ampere)
    from rigserve.bench.stage.pool import rehearse

    result = rehearse(last, as_ampere)
    print(json.dumps(result._asdict(), indent=2) if as_json else result)


@app.command()
def pipeline(
    scale: Annotated[float, typer.Option(min=1, max=1000, help="How many times slower than the rig to run.")] = 25,
    context_drafts: Annotated[
        bool, typer.Option("--context-drafts", help="Turn context drafts on, as --trace always does.")
    ] = False,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help='Replay real text: one {"prompt", "answer"} object a line.')
    ] = None,
    streams: Annotated[int, typer.Option(min=1, max=8, help="Replay this many traces at once.")] = 1,
    tools: Annotated[bool, typer.Option("--tools", help="Replay with a grammar, as a request with tools has.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time our scheduler beside vLLM's, on four CPU stages paced as the rig's are.

    It takes about six minutes. With --trace it fetches the demo model for its tokenizer, and takes about ten minutes
    for each 1,000 tokens of answers.
    """
    if not trace and (tools or streams > 1):
        raise UserError("--streams and --tools need --trace FILE")
    require_serve_extra()
    from rigserve.bench import pipeline, replay

    report = replay.measure(trace, MODEL, scale, streams, tools) if trace else pipeline.measure(scale, context_drafts)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        Console().print((replay if trace else pipeline).as_table(report))


def _require_card(need_gib: int, as_ampere: bool) -> None:
    """Refuse to run without a suitable card, and set Triton up for `--as-ampere`.

    This creates no CUDA context, because its memory would be counted against the engine that is measured.
    """
    import torch

    from rigserve.bench.ampere import compile_as_ampere

    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        raise UserError(
            "this benchmark needs a CUDA card of sm_80 or later; `bench kernels --compile sm_80` needs none"
        )
    free_gib = (torch.cuda.get_device_properties().total_memory - torch.cuda.device_memory_used()) / 2**30
    if free_gib < need_gib:
        raise UserError(f"this benchmark needs {need_gib} GiB free on the first card, which has {free_gib:.0f}")
    if as_ampere and torch.cuda.get_device_capability() != (9, 0):
        raise UserError("--as-ampere is for a Hopper card")
    if as_ampere:
        compile_as_ampere()


def _report(rows: list["KernelTiming"], extras: dict[str, Any], as_json: bool) -> None:
    from rigserve.bench import results
    from rigserve.patches.tuning.timing import bandwidth_gb_s

    if as_json:
        print(json.dumps(results.as_json(rows, bandwidth_gb_s()) | extras, indent=2))
    else:
        Console().print(results.as_table(rows, bandwidth_gb_s()))


def _compile(archs: list[str], as_json: bool) -> None:
    from rigserve.bench.builds import build_all
    from rigserve.patches.kernels.offline import ARCHITECTURES

    if unknown := [arch for arch in archs if arch not in ARCHITECTURES]:
        raise UserError(f"cannot compile for {unknown[0]!r}; choose from {', '.join(ARCHITECTURES)}")
    builds = build_all(list(dict.fromkeys(archs)))
    if as_json:
        print(json.dumps({"kernels": [build._asdict() for build in builds]}, indent=2))
        return
    Console().print(tabulate(("Kernel", "Card", ">Registers", ">Spill, bytes", ">Shared, bytes"), builds))


@app.command()
def router(as_json: AsJson = False) -> None:
    """Time the router beside a direct connection to the same replica. It needs no GPU."""
    require_serve_extra()
    from rigserve.bench.router import RATE, measure

    with redirect_stdout(sys.stderr):
        rows = measure(Console(stderr=True, highlight=False))
    if as_json:
        listed = [row._asdict() | {"added_ms": row.added_ms} for row in rows]
        print(json.dumps({"chunks_per_s": RATE, "rows": listed}, indent=2))
        return
    cells = ((row.work, *(f"{ms:.2f}" for ms in (row.direct_ms, row.router_ms, row.added_ms))) for row in rows)
    title = f"Measured here, at {RATE} chunks per second in each stream"
    Console().print(tabulate(("Work", ">Direct, ms", ">Router, ms", ">Added, ms"), cells, title=title))
