"""Define `rigserve validate`. Its implementation is imported late, so that other commands start quickly."""

import asyncio
import json
import os
import re
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from rigserve.cli.common import AsJson
from rigserve.cli.options import items, tokens
from rigserve.common.errors import UserError

if TYPE_CHECKING:
    from rigserve.validate.client.endpoint import Endpoint

MAX_STREAMS, MAX_CELLS = 1024, 32
CONTEXTS = range(256, 2**22 + 1)
INTERRUPTED = 130


class _RunByDefault(TyperGroup):
    """This group treats `validate URL` as `validate run URL`."""

    def parse_args(self, ctx: Any, args: list[str]) -> Any:
        return super().parse_args(ctx, args if not args or args[0] in (*self.commands, "--help") else ["run", *args])


app = typer.Typer(
    cls=_RunByDefault,
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Measure any OpenAI endpoint and write its report: rigserve validate URL --out DIR [--only SECTIONS] "
    "[--concurrency LIST] [--seconds N] [--contexts LIST]. `run --help` lists every option.",
)

Url = Annotated[str, typer.Argument(metavar="URL", help="The server, such as http://localhost:8000.")]
Model = Annotated[str | None, typer.Option(help="The model to test. By default, the first in /v1/models.")]
ApiKey = Annotated[str | None, typer.Option(help="By default, the first of RIGSERVE_API_KEYS, or OPENAI_API_KEY.")]
Timeout = Annotated[float, typer.Option(min=1, max=86_400, help="The most seconds that one request may take.")]


def _numbers(flag: str, text: str, allowed: range) -> tuple[int, ...]:
    """Parse an option's comma-separated numbers, which may be written like `8K`, and return them sorted and unique."""
    words = items(text.strip(", ")) or []
    values = [int(word) if re.fullmatch(r"\d{1,9}", word, re.ASCII) else tokens(flag, word) or 0 for word in words]
    if len(values) > MAX_CELLS or any(value not in allowed for value in values):
        raise UserError(
            f"{flag} takes up to {MAX_CELLS} numbers from {allowed[0]} to {allowed[-1]}, with commas between"
        )
    return tuple(sorted(set(values)))


def _progress() -> Callable[[str, str], None]:
    start = time.monotonic()
    return lambda name, text: print(f"[{time.monotonic() - start:4.0f} s] {name}: {text}", file=sys.stderr, flush=True)


def _with_server(
    url: str, model: str | None, key: str | None, timeout_s: float, work: Callable[["Endpoint"], Awaitable[None]]
) -> bool:
    """Connect to the server and run `work`. Return False if Ctrl-C or SIGTERM interrupted it."""
    from rigserve.validate.client.endpoint import Endpoint

    key = key or os.environ.get("RIGSERVE_API_KEYS", "").strip(", ").partition(",")[0] or os.getenv("OPENAI_API_KEY")

    async def main() -> None:
        endpoint, task = Endpoint(url, key, timeout_s), asyncio.current_task()
        assert task
        signal.signal(signal.SIGTERM, lambda *_: task.get_loop().call_soon_threadsafe(task.cancel))
        try:
            await endpoint.open(model)
            await work(endpoint)
        finally:
            await endpoint.close()

    try:
        asyncio.run(main())
    except (KeyboardInterrupt, asyncio.CancelledError):
        return False
    return True


@app.command()
def run(
    url: Url,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder for report.md and each section's JSON.")
    ] = None,
    share: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the plan and its speeds, with no name or address.")
    ] = None,
    only: Annotated[str | None, typer.Option(metavar="SECTIONS", help="Such as decode,prefill. Default: all.")] = None,
    concurrency: Annotated[str, typer.Option(metavar="LIST", help="Stream counts to time decode at.")] = "1,2,4,8",
    seconds: Annotated[float, typer.Option(min=0.5, max=600, help="Seconds to time decode at each stream count.")] = 20,
    contexts: Annotated[str, typer.Option(metavar="LIST", help="Prefill and recall prompt lengths.")] = "8192,65536",
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Prompts per prefill length; quality runs.")] = 3,
    max_tokens: Annotated[int, typer.Option(min=1, max=2**20, help="The most tokens that an answer may have.")] = 4096,
    tasks: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own questions and answers.")] = None,
    reference: Annotated[Path | None, typer.Option(metavar="FILE", help="A file from `validate record`.")] = None,
    baseline: Annotated[Path | None, typer.Option(metavar="DIR", help="Take thresholds from this good run.")] = None,
    published: Annotated[
        Literal["cmp8", "cmp8-blackwell2", "blackwell4"] | None,
        typer.Option(help="Quote this rig's published speeds, for a server that does not name its cards."),
    ] = None,
    local_cards: Annotated[bool, typer.Option("--local-cards", help="Monitor this machine's cards.")] = False,
    model: Model = None,
    api_key: ApiKey = None,
    timeout: Timeout = 1800,
) -> None:
    """Measure a server. The word `run` may be left out. The exit status is 1 if a section fails."""
    from rigserve.common.yaml_file import suggest
    from rigserve.validate import run as runner
    from rigserve.validate.folder import REPORT, RunFolder
    from rigserve.validate.reporting.report import gaps, gate_text
    from rigserve.validate.results import SECTIONS, Quality
    from rigserve.validate.sections.job import Settings
    from rigserve.validate.sections.reference import read_reference
    from rigserve.validate.sections.tasks import read_tasks
    from rigserve.validate.share import read_shared, shared_plan, write_shared

    if share and (share.is_dir() or not os.access(share.parent, os.W_OK)):
        raise UserError(f"cannot write the file {share}")
    if share and share.exists():
        read_shared(share)  # Only an earlier file of this kind is replaced.
    keeps_report = bool(out)
    if not out:
        if not share:
            raise UserError("give --out, --share or both")
        scratch = TemporaryDirectory()
        out, only = Path(scratch.name), only or "provenance,decode,prefill"
    sections = tuple(SECTIONS if only is None else items(only.lower().strip(", ")) or ())
    if unknown := [name for name in sections if name not in SECTIONS]:
        raise UserError(f"there is no section {unknown[0][:40]!r}; {suggest(unknown[0], SECTIONS)}")
    settings = Settings(
        sections=sections,
        concurrency=_numbers("--concurrency", concurrency, range(1, MAX_STREAMS + 1)),
        seconds=seconds,
        contexts=_numbers("--contexts", contexts, CONTEXTS),
        repeats=repeats,
        max_tokens=max_tokens,
        tasks=read_tasks(tasks) if tasks else (),
        reference=read_reference(reference) if reference else None,
        baseline=RunFolder.finished(baseline) if baseline else None,
        published=published,
        local_cards=local_cards,
    )
    if baseline and baseline.resolve() == out.resolve():
        raise UserError("--out would replace the --baseline run; choose another folder")
    sha256 = settings.baseline and settings.baseline.get(Quality).reference_sha256
    if settings.baseline and settings.reference and "quality" in sections and sha256 != settings.reference.sha256:
        raise UserError(f"{baseline} was not scored against this reference, so its thresholds do not carry over")
    folder = RunFolder(out)
    if "quality" in sections and not reference and folder.get(Quality).figures:
        raise UserError(f"{out} holds quality figures that would be lost; give --reference, --only or another --out")
    if not keeps_report:  # Nothing would be left of a run that cannot be shared, so find that out first.
        first = replace(settings, sections=("provenance",))
        _with_server(url, model, api_key, timeout, lambda e: runner.run(e, first, folder, lambda *_: None))
        shared_plan(folder)
    earlier = dict(folder.sections)
    completed = _with_server(url, model, api_key, timeout, lambda e: runner.run(e, settings, folder, _progress()))
    fresh = {name: each for name, each in folder.sections.items() if each is not earlier.get(name)}
    for name, section in fresh.items():
        failed = [gate_text(gate) for gate in section.gates if not gate.passed]
        why = failed or gaps(section) or section.notes[:1] * (section.status == "not measured")
        print(f"{name:<12} {section.status:<13} {'; '.join(why)}".rstrip())
    if fresh and keeps_report:
        print(f"The report is {out / REPORT}")
    if share and completed:
        write_shared(folder, share)
        print(f"Wrote {share}. It holds no address, name, path or prompt, and nothing was sent anywhere.")
    if not completed:
        left = ",".join(name for name in sections if name not in fresh or name == "thermals")
        kept = f" Finished sections are kept{left and f'; go on with --only {left}'}" if keeps_report else ""
        print(f"Interrupted.{kept}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED)
    raise typer.Exit(int(any(section.status == "failed" for section in fresh.values())))


@app.command()
def record(
    url: Url,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The reference to write.")],
    samples: Annotated[int, typer.Option(min=1, max=128, help="How many prompts the server continues.")] = 32,
    max_tokens: Annotated[int, typer.Option(min=1, max=512, help="The most tokens to add to each prompt.")] = 128,
    model: Model = None,
    api_key: ApiKey = None,
    timeout: Timeout = 1800,
) -> None:
    """Record a trusted server's text and log-probabilities, as the reference for the quality section."""
    from rigserve.validate.client.endpoint import RequestError
    from rigserve.validate.client.streams import Unsupported
    from rigserve.validate.folder import exists, write_atomically
    from rigserve.validate.sections import reference

    if exists(out) or not os.access(out.parent, os.W_OK):
        raise UserError(f"{out} exists already" if out.exists() else f"cannot write in {out.parent}")
    log = _progress()

    async def work(server: "Endpoint") -> None:
        try:
            recorded = await reference.record(server, samples, max_tokens, lambda text: log("record", text))
        except (Unsupported, RequestError) as error:
            raise UserError(f"cannot record a reference: {error}") from None
        write_atomically(out, json.dumps(recorded.model_dump()) + "\n")
        print(f"{out} holds {len(recorded.samples)} texts. Its hash is {recorded.sha256}")

    if not _with_server(url, model, api_key, timeout, work):
        raise typer.Exit(INTERRUPTED)


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(metavar="A", help="The first run's folder.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="The second run's folder.")],
    as_json: AsJson = False,
) -> None:
    """Set two runs side by side, as Markdown, and mark the differences that are within noise."""
    from rigserve.validate.folder import RunFolder
    from rigserve.validate.reporting.compare import as_markdown, compare

    result = compare(RunFolder.finished(first), RunFolder.finished(second))
    print(json.dumps(result, indent=2) if as_json else as_markdown(result))
