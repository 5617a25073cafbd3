"""What a benchmark reports."""

from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Table


class Row(NamedTuple):
    work: str
    ours_us: float
    peer: str
    peer_us: float | None
    """None on a card that cannot run the peer."""

    @property
    def speedup(self) -> float | None:
        return None if self.peer_us is None else self.peer_us / self.ours_us


def as_json(rows: list[Row]) -> dict[str, Any]:
    return {
        "card": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("rigserve", "vllm", "torch", "triton")},
        "rows": [row._asdict() | {"speedup": row.speedup} for row in rows],
    }


def as_table(rows: list[Row]) -> Table:
    table = Table("Work", "Peer", box=box.SIMPLE_HEAD, title=f"Measured on {torch.cuda.get_device_name()}")
    for title in ("Peer, µs", "Ours, µs", "Speed-up"):
        table.add_column(title, justify="right")
    for row in rows:
        peer, speedup = ("cannot run", "-") if row.peer_us is None else (f"{row.peer_us:,.1f}", f"{row.speedup:.2f}")
        table.add_row(row.work, row.peer, peer, f"{row.ours_us:,.1f}", speedup)
    return table
