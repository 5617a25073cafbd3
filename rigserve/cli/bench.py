"""`rigserve bench`."""

import json
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from placement.errors import UserError
from rigserve.cli.common import AsJson
from rigserve.cli.extras import require_serve_extra

if TYPE_CHECKING:
    from rigserve.bench.results import Row

app = typer.Typer(no_args_is_help=True, help="Time our code beside its peer, in one run.", rich_markup_mode=None)


@app.command()
def kernels(
    archs: Annotated[
        str | None, typer.Option("--compile", metavar="LIST", help="Only build, for cards such as sm_80,sm_120.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time sparse attention and the indexer beside FlashMLA and DeepGEMM."""
    require_serve_extra()
    if archs is not None:
        _compile([arch.strip() for arch in archs.split(",")], as_json)
        return

    def measure() -> Iterable["Row"]:
        from rigserve.bench import kernels

        return kernels.measure()

    _report(measure, as_json, need_gib=8)


@app.command()
def stage(as_json: AsJson = False) -> None:
    """Time one TP2 rank's share of a 12-layer last stage beside stock vLLM."""
    require_serve_extra()
    from rigserve.bench.stage import measure

    _report(measure, as_json, need_gib=56)


@app.command()
def pipeline(
    scale: Annotated[float, typer.Option(min=1, max=1000, help="How many times slower than the rig to run.")] = 25,
    as_json: AsJson = False,
) -> None:
    """Time our scheduler beside vLLM's, on four CPU stages paced as the rig's are. It takes about six minutes."""
    require_serve_extra()
    from rigserve.bench.pipeline import as_table, measure

    report = measure(scale)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        Console().print(as_table(report))


def _report(measure: Callable[[], Iterable["Row"]], as_json: bool, need_gib: int) -> None:
    import torch

    from rigserve.bench import results

    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        raise UserError(
            "this benchmark needs a CUDA card of sm_80 or later; `bench kernels --compile sm_80` needs none"
        )
    if (free_gib := torch.cuda.mem_get_info()[0] / 2**30) < need_gib:
        raise UserError(f"this benchmark needs {need_gib} GiB free on the first card, which has {free_gib:.0f}")
    with redirect_stdout(sys.stderr):  # vLLM logs to standard output.
        rows = list(measure())
    if as_json:
        print(json.dumps(results.as_json(rows), indent=2))
    else:
        Console().print(results.as_table(rows))


def _compile(archs: list[str], as_json: bool) -> None:
    from patches.kernels.offline import ARCHITECTURES
    from rigserve.bench.builds import build_all

    if unknown := [arch for arch in archs if arch not in ARCHITECTURES]:
        raise UserError(f"cannot compile for {unknown[0]!r}; choose from {', '.join(ARCHITECTURES)}")
    builds = [build for arch in archs for build in build_all(arch)]
    if as_json:
        print(json.dumps({"kernels": [build._asdict() for build in builds]}, indent=2))
        return
    table = Table("Kernel", "Card", "Registers", "Spill, bytes", "Shared, bytes", box=box.SIMPLE_HEAD)
    for build in builds:
        table.add_row(*map(str, build))
    Console().print(table)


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
    table = Table("Work", box=box.SIMPLE_HEAD, title=f"Measured here, at {RATE} chunks a second in each stream")
    for title in ("Direct, ms", "Router, ms", "Added, ms"):
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(row.work, *(f"{ms:.2f}" for ms in (row.direct_ms, row.router_ms, row.added_ms)))
    Console().print(table)
