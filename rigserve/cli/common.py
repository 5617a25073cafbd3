"""Define the options, the output and the install check that several commands share."""

from importlib.util import find_spec
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rigserve.common.errors import UserError
from rigserve.placement.cost.proposal import Proposal
from rigserve.report.table import headline, placement_table

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
ServedName = Annotated[str | None, typer.Option(help="The model's id in the API. By default, MODEL.")]
KeepWeights = Annotated[bool, typer.Option(help="Leave the weights on the cards while an engine restarts.")]
Tune = Annotated[bool, typer.Option(help="Have each host tune its kernels on its first start, and keep the result.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Ray's and vLLM's logs.")]
VllmArgs = Annotated[list[str] | None, typer.Argument(metavar="[-- VLLM_ARGS]", help="Passed on to vLLM.")]


def require_serve_extra() -> None:
    if missing := [name for name in ("ray", "torch", "vllm") if find_spec(name) is None]:
        raise UserError(f"this command needs {', '.join(missing)}; install rigserve with its `serve` extra")


def print_table(rows: list[dict[str, Any]], if_empty: str) -> None:
    """Print rows under their keys. A value is never cut, and is never read as markup or by the terminal."""
    if not rows:
        print(if_empty)
        return
    table = Table(box=None, pad_edge=False)
    for name, value in rows[0].items():
        table.add_column(name.replace("_", " "), justify="left" if isinstance(value, str) else "right")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row.values()))
    Console(width=1000).print(table)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"
    return "-" if value is None else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def show_proposal(proposal: Proposal, console: Console) -> None:
    """Print a plan's headline and stages, the reasons for its DCP and draft weights, and its warnings."""
    console.print(headline(proposal.plan), placement_table(proposal.plan), sep="\n")
    for choice, why in proposal.reasons:
        if choice.startswith(("DCP", "Draft weights")):  # The table does not show these.
            console.print(f"{choice}: {why}", markup=False)
    for warning in proposal.warnings:
        console.print(warning, markup=False)
