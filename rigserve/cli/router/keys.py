"""Define `rigserve keys`, which edits the router's key file."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from pydantic import ValidationError

from rigserve.cli.common import AsJson, print_table
from rigserve.common.errors import UserError
from rigserve.common.files import state_folder
from rigserve.common.invalid import InvalidValue
from rigserve.common.unicode import well_formed
from rigserve.configs.key_file import add_key, remove_key
from rigserve.serve_apps.router.requests.keys import key_file_warnings, load_key_file

app = typer.Typer(
    help="Add, list and remove API keys. A running router reads the change within a second.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="Metrics, usage and the status page show this name.")]
KeyFile = Annotated[
    Path | None, typer.Option("--key-file", "--file", metavar="FILE", help="By default, ~/.rigserve/keys.yaml.")
]


def _path(given: Path | None) -> Path:
    return given.expanduser() if given else state_folder() / "keys.yaml"


@app.command()
def add(
    name: Name,
    key_file: KeyFile = None,
    role: Annotated[
        Literal["user", "monitor"], typer.Option(help="A monitor reads metrics and status, and cannot generate.")
    ] = "user",
    priority: Annotated[int, typer.Option(help="From -100 to 100. Higher goes first.")] = 0,
    max_running: Annotated[int | None, typer.Option(help="How many of its requests may run at once.")] = None,
    max_queued: Annotated[int | None, typer.Option(help="How many of its requests may wait.")] = None,
    tokens_per_minute: Annotated[int | None, typer.Option(help="Limit its uncached and generated tokens.")] = None,
) -> None:
    """Make a key and print it. The file keeps only its hash, so it cannot be shown again."""
    limits = {"max_running": max_running, "max_queued": max_queued, "tokens_per_minute": tokens_per_minute}
    try:
        print(add_key(_path(key_file), {"name": well_formed(name), "role": role, "priority": priority, **limits}))
    except ValidationError as invalid:
        value = InvalidValue(invalid)
        raise UserError(f"{value.flag.replace('--name', 'NAME')}: {value.problem}") from None
    print(f"Keep this key: {_path(key_file)} has only its hash. Give the router that --key-file.", file=sys.stderr)


@app.command("list")
def list_keys(key_file: KeyFile = None, as_json: AsJson = False) -> None:
    """List the keys' names and limits, and never the keys themselves."""
    keys = load_key_file(path := _path(key_file))
    rows = [key.model_dump(exclude={"key", "sha256"}) | {"hashed": not key.key} for key in keys]
    if as_json:
        print(json.dumps({"keys": rows}, indent=2))
    else:
        print_table(rows, f"{path} has no keys, so the router refuses every request.")
    for warning in key_file_warnings(path, keys):
        print(warning, file=sys.stderr)


@app.command()
def remove(name: Name, key_file: KeyFile = None) -> None:
    """Remove a key. Its open requests finish."""
    remove_key(_path(key_file), name)
    print(f"Removed {name!r} from {_path(key_file)}.")
