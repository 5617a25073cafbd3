"""Define the `rigserve checkpoint` commands: fetch, convert, verify, shards and sample."""

import json
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.console import Console

from rigserve.checkpoint.lists import read_list, shards_by_host
from rigserve.checkpoint.units import format_size
from rigserve.cli.common import AsJson, require_serve_extra
from rigserve.cli.options import ReplicaCount, with_plan_options
from rigserve.common.errors import UserError, file_errors
from rigserve.common.files import write_keeping_old
from rigserve.models import index_folder, read_shape, shape_as_fetched
from rigserve.placement import planner
from rigserve.placement.hardware.rig import MIN_READ_MB_S, Host, load_rig
from rigserve.placement.models.exl3 import Exl3
from rigserve.placement.models.presets import SOURCES
from rigserve.placement.models.shards import Shards, summary
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import Layout

if TYPE_CHECKING:
    from rigserve.checkpoint.verify import VerifyReport

app = typer.Typer(no_args_is_help=True, help="Fetch, build, check and split checkpoints.", rich_markup_mode=None)

_FAULTS_SHOWN = 50


def _check_rate(value: float | None) -> float | None:
    if value is not None and not MIN_READ_MB_S <= value < math.inf:
        raise UserError(f"--read-mb-s takes at least {MIN_READ_MB_S} MB per second, not {value:g}")
    return value


Threads = Annotated[int, typer.Option(min=1, max=64, help="Process this many shards at once, one per core.")]
ReadRate = Annotated[
    float | None, typer.Option(metavar="N", callback=_check_rate, help="Read at most N MB per second. Default: no cap.")
]


def _console() -> Console:
    return Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


@app.command()
@with_plan_options
def fetch(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A preset, or a Hugging Face id with an optional @REVISION.")
    ],
    target: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder, or an earlier fetch.")],
    options: PlanOptions,
    rig_file: Annotated[
        Path | None, typer.Option("--rig", help="Fetch only one host's shards of this rig's plan.")
    ] = None,
    host: Annotated[str | None, typer.Option(metavar="NAME", help="That host. By default, this machine.")] = None,
    replicas: ReplicaCount = 1,
    threads: Threads = 2,
    read_mb_s: ReadRate = None,
    # A replica gives these three.
    layout: Annotated[str | None, typer.Option(hidden=True)] = None,
    stages: Annotated[str, typer.Option(hidden=True)] = "",
    progress_s: Annotated[float, typer.Option(hidden=True)] = 30,
) -> None:
    """Download a checkpoint at one revision. A GLM-5 with NVFP4 experts is converted, shard by shard.

    Run the same command again to resume, or to add the shards of another plan.
    """
    require_serve_extra()
    from rigserve.checkpoint.fetch import all_shards, fetch
    from rigserve.checkpoint.hub import Source
    from rigserve.checkpoint.progress import Limits
    from rigserve.cluster.host.this_host import own_entry

    rig = load_rig(rig_file) if rig_file else None
    entry = own_entry(rig, host) if rig else None
    if (host or rig) and not entry:
        raise UserError("give --rig, and --host unless the rig file has this machine's address or name")

    def choose(folder: Path) -> list[str]:
        if layout:
            return Shards(folder, Layout.model_validate_json(layout)).of_stages(list(map(int, stages.split(","))))
        if not (rig and entry):
            return all_shards(folder)
        chosen = options.model_copy(update={"replicas": replicas})
        planned = planner.plan(rig, shape_as_fetched(folder), chosen).plan.layout
        return [
            name
            for name in shards_by_host(folder, rig, planned, replicas)[entry.name].files
            if name.endswith(".safetensors")
        ]

    limits = Limits(threads, read_mb_s or (entry.read_mb_s if entry else None), progress_s)
    manifest = fetch(Source.parse(SOURCES.get(source.lower(), source)), target.expanduser(), choose, limits, _console())
    size = format_size(sum(each.bytes for each in manifest.files.values()))
    print(f"{target} holds {size} of {manifest.source}, in {len(manifest.files)} files.")


@app.command()
def convert(
    source: Annotated[Path, typer.Argument(metavar="SRC", help="A GLM-5 checkpoint with ModelOpt's NVFP4 experts.")],
    target: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder, or an earlier conversion.")],
    threads: Threads = 2,
    read_mb_s: ReadRate = None,
) -> None:
    """Build the hybrid format: keep the NVFP4 experts, and quantise attention and the other MLPs to INT8.

    Run the same command again to resume an interrupted conversion, or to make damaged files again.
    """
    require_serve_extra()
    from rigserve.checkpoint.convert import convert
    from rigserve.checkpoint.progress import Limits

    files = convert(source, target, Limits(threads, read_mb_s), _console()).files
    print(f"{target} is complete: {format_size(sum(each.bytes for each in files.values()))} in {len(files)} files.")


@app.command()
def verify(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A hybrid, NVFP4 or BF16 checkpoint of GLM-5.")],
    source: Annotated[Path | None, typer.Option(metavar="SRC", help="Report each tensor's error against SRC.")] = None,
    files_from: Annotated[Path | None, typer.Option(metavar="LIST", help="Check only the listed files.")] = None,
    threads: Threads = 2,
    read_mb_s: ReadRate = None,
    as_json: AsJson = False,
) -> None:
    """Check hashes, tensors, shapes and scales. The exit status is 2 if anything is wrong."""
    require_serve_extra()
    from rigserve.checkpoint.progress import Limits
    from rigserve.checkpoint.verify import verify

    if source and files_from:
        raise UserError("--source compares whole checkpoints; leave out --files-from")
    only = read_list(files_from) if files_from else None
    report = verify(folder, source, only, Limits(threads, read_mb_s), _console())
    print(_report_json(report) if as_json else _report_text(folder, report), end="")
    if report.faults:
        raise UserError(f"{folder} failed verification: {summary(report.faults, 1)}")


def _report_json(report: "VerifyReport") -> str:
    errors = {
        tensor: {
            "kind": each.kind,
            "relative_error": each.relative_error if math.isfinite(each.relative_error) else None,
        }
        for tensor, each in report.differences.items()
    }
    counts = {"shards": report.shards, "tensors": report.tensors, "hashed_files": report.hashed}
    return json.dumps({"ok": not report.faults, **counts, "faults": report.faults, "errors": errors}, indent=2) + "\n"


def _report_text(folder: Path, report: "VerifyReport") -> str:
    rounded = {name: each for name, each in report.differences.items() if each.kind in ("int8", "nvfp4")}
    lines = [f"{each.relative_error:8.3%}  {each.kind:5}  {name}" for name, each in rounded.items()]
    if report.differences:
        same = sum(each.ok for name, each in report.differences.items() if name not in rounded)
        lines.append(f"{len(rounded):,} tensors have the relative errors above, and {same:,} equal the source's.")
    lines += report.faults[:_FAULTS_SHOWN]
    if len(report.faults) > _FAULTS_SHOWN:
        lines.append(f"--json lists all {len(report.faults):,} faults.")
    if not report.faults:
        hashes = f"{report.hashed} files match the manifest" if report.hashed else "there is no manifest of hashes"
        lines.append(f"{folder} passed: {report.tensors:,} tensors in {report.shards} shards, and {hashes}.")
    return "".join(f"{line}\n" for line in lines)


@app.command()
@with_plan_options
def shards(
    rig_file: Annotated[Path, typer.Argument(metavar="RIG", help="A rig file.")],
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help="A folder or a Hugging Face id.")],
    options: PlanOptions,
    host: Annotated[str | None, typer.Option(metavar="NAME", help="Print only this host's list.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write HOST.txt files, and print rsync commands.")
    ] = None,
    replicas: ReplicaCount = 1,
    as_json: AsJson = False,
) -> None:
    """List the files that each host of a plan needs, for `rsync --files-from`."""
    rig = load_rig(rig_file)
    if host is not None and host not in (names := [each.name for each in rig.hosts]):
        raise UserError(f"{rig_file} has no host {host[:80]!r}; it has {', '.join(names)}")
    folder = index_folder(model, rig)
    layout = planner.plan(rig, read_shape(str(folder)), options.model_copy(update={"replicas": replicas})).plan.layout
    found = {name: each for name, each in shards_by_host(folder, rig, layout, replicas).items() if host in (None, name)}
    if out:
        for name, needed in found.items():
            write_keeping_old(out / f"{name}.txt", needed.text.encode())
    if as_json:
        hosts = {
            name: {"stages": each.stages, "bytes": each.nbytes, "files": each.files} for name, each in found.items()
        }
        print(json.dumps({"hosts": hosts}, indent=2))
        return
    for name, needed in found.items():
        if out or not host:
            stages = f"stages {', '.join(map(str, needed.stages))}" if needed.stages else "no stage"
            size = "" if needed.nbytes is None else f", {format_size(needed.nbytes)}"
            print(f"# {name}: {stages}; {len(needed.files)} files{size}")
        print(_rsync(folder, out / f"{name}.txt", rig.host(name)) if out else needed.text, end="")


def _rsync(folder: Path, listing: Path, host: Host) -> str:
    """Return the rsync command that copies a host's files to it.

    `-L` follows the symlinks of a Hugging Face cache, and `-s` stops the remote shell from interpreting the path.
    """
    # No remote shell expands `~/`, but a relative path starts at the home folder anyway.
    remote = (host.model_path or str(folder.absolute())).removeprefix("~/")
    address = host.address or host.name
    target = f"{f'[{address}]' if ':' in address else address}:{remote}/"
    return (
        shlex.join(["rsync", "-aLs", "--mkpath", f"--files-from={listing}", "--", f"{folder.absolute()}/", target])
        + "\n"
    )


@app.command()
def sample(
    folder: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
    layers: Annotated[int, typer.Option(min=1, max=128, help="The number of layers, not counting the MTP layer.")] = 8,
    real_attention: Annotated[
        bool, typer.Option("--real-attention", help="Use the real heads and top-k, which vLLM's own kernels need.")
    ] = False,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="The same seed gives the same weights.")] = 0,
    form: Annotated[
        Literal["bf16", "nvfp4", "exl3", "int4"],
        typer.Option("--format", help="The weights' format. `convert` takes nvfp4."),
    ] = "bf16",
    family: Annotated[Literal["glm-5", "glm-5.3-flash"], typer.Option(help="The model's architecture.")] = "glm-5",
    tp: Annotated[int, typer.Option(min=1, max=4, help="Cut exl3 experts for this tensor-parallel (TP) size.")] = 1,
    shards: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Most shards to write. Default: 1, or 8 for nvfp4.")
    ] = None,
) -> None:
    """Write a small random GLM, with a tokenizer and a multi-token prediction (MTP) layer."""
    require_serve_extra()
    if tp > 1 and (form != "exl3" or tp == 3):
        raise UserError("--tp is for --format exl3, and takes 1, 2 or 4")
    as_flash = family == "glm-5.3-flash"
    if form == ("exl3" if as_flash else "int4"):
        raise UserError(f"--format {form} is only for --family {'glm-5' if as_flash else 'glm-5.3-flash'}")
    if as_flash and layers < 2:
        raise UserError("GLM-5.3-Flash has two kinds of layer, so it needs --layers 2 or more")
    with file_errors("write", folder):
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} is not empty; name a new folder")
    from rigserve.checkpoint.sample.model import write_sample  # This imports torch, which takes seconds.

    nvfp4, exl3 = form == "nvfp4", Exl3(format="exl3-trellis", tp=tp) if form == "exl3" else None
    write_sample(
        folder,
        layers,
        real_attention,
        seed,
        nvfp4,
        shards or (8 if nvfp4 else 1),
        exl3,
        as_flash=as_flash,
        as_int4=form == "int4",
    )
    print(f"Wrote {folder}")
