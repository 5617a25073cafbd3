"""Makes a terminal table from rows. Every cell is a Text, so that no name is read as Rich markup."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text


def tabulate(columns: Iterable[str], rows: Iterable[Iterable[object]], **style: Any) -> Table:
    """Return the table, with `style` as Rich's options. A column whose title starts with `>` is aligned right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, **style)
    for title in columns:
        table.add_column(title.lstrip(">"), justify="right" if title.startswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    return table
