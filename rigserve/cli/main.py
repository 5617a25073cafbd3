"""Assemble the `rigserve` command from its sub-commands, and turn failures into messages and exit statuses."""

import io
import os
import signal
import sys
from typing import Annotated

import typer

from rigserve import __version__
from rigserve.cli import bench, checkpoint, configs, demo, dry_run, init, node, operate, plan, probe, serve, validate
from rigserve.cli.router import connect, keys, usage
from rigserve.cluster.runtime.privacy import QUIET_ENV
from rigserve.common.errors import StartError, UserError

app = typer.Typer(
    help="Serve very large mixture-of-experts models on PCIe and Ethernet rigs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo.demo, init.init, serve.serve, probe.probe, plan.plan, dry_run.dry_run, configs.configs):
    app.command()(command)
for operation in (operate.doctor, operate.status, operate.logs, operate.resume):
    app.command()(operation)
app.command()(connect.connect)
app.command()(usage.usage)
app.add_typer(keys.app, name="keys")
app.add_typer(node.app, name="node")
app.add_typer(bench.app, name="bench")
app.add_typer(checkpoint.app, name="checkpoint")
app.add_typer(validate.app, name="validate")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rigserve {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Run the command as this process's only job."""
    try:
        run_command()
    finally:
        # While the interpreter exits, Python's own handler would turn a Ctrl-C into a traceback.
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def run_command() -> None:
    """Run the command. A user's mistake exits with status 2, and a failed start with status 1."""
    os.environ.update(QUIET_ENV | os.environ)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A path or a name may hold what the locale cannot encode.
    try:
        app()
    except (UserError, StartError) as error:
        print(f"rigserve: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
