"""Define `rigserve usage`, which reports who used the rig and which requests were slow."""

import csv
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from rigserve.cli.common import AsJson, print_table
from rigserve.common.errors import UserError
from rigserve.common.unicode import well_formed
from rigserve.operate.usage import TOTALS, UsageRecord
from rigserve.serve_apps.router.records.usage import UsageRow, usage_file

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def usage(
    days: Annotated[int, typer.Option(min=1, max=10_000, help="How many days to cover, with today.")] = 30,
    key: Annotated[str | None, typer.Option(metavar="NAME", help="Show only this key's requests.")] = None,
    slow: Annotated[
        bool, typer.Option("--slow", help="List the requests that waited longest for their first token.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="How many requests --slow lists.")] = 20,
    request: Annotated[str | None, typer.Option(metavar="ID", help="Show the request with this x-request-id.")] = None,
    file: Annotated[Path | None, typer.Option(help="By default, ~/.rigserve/usage.sqlite3.")] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV and nothing else.")] = False,
) -> None:
    """Sum the requests and tokens by key and day, or list slow requests. Run it on the head."""
    if as_json and as_csv:
        raise UserError("give --json or --csv, not both")
    record = UsageRecord(file or usage_file(), days, key and well_formed(key))
    rows = record.request(well_formed(request)) if request else record.slowest(limit) if slow else record.totals()
    name, columns = ("requests", UsageRow._fields) if slow or request else ("totals", TOTALS)
    if as_json:
        print(json.dumps({name: rows}, indent=2))
    elif as_csv:
        csv.writer(sys.stdout).writerows([columns, *(map(_as_text, row.values()) for row in rows)])
    else:
        print_table(rows, f"There were no such requests in the last {days} day(s).")


def _as_text(value: object) -> object:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value
