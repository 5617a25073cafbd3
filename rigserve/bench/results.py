"""Format a GPU benchmark's timings as JSON or as a table."""

from importlib.metadata import version
from typing import Any

import torch
from rich import box
from rich.table import Table

from rigserve.patches.tuning.timing import KernelTiming


def as_json(rows: list[KernelTiming], bandwidth_gb_s: float) -> dict[str, Any]:
    return {
        "card": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("rigserve", "vllm", "torch", "triton")},
        "bandwidth_gb_s": bandwidth_gb_s,
        "rows": [row._asdict() | {"speedup": row.speedup, "floor_us": row.floor_us(bandwidth_gb_s)} for row in rows],
    }


def as_table(rows: list[KernelTiming], bandwidth_gb_s: float) -> Table:
    table = Table("Work", "Peer", box=box.SIMPLE_HEAD, title=f"Measured on {torch.cuda.get_device_name()}")
    table.caption = f"The floor is the time to move the data at {bandwidth_gb_s:,.0f} GB/s, this card's rate in a copy."
    for title in ("Peer, µs", "Ours, µs", "Floor, µs", "Speed-up"):
        table.add_column(title, justify="right")
    for row in rows:
        peer, speedup = ("cannot run", "-") if row.peer_us is None else (f"{row.peer_us:,.1f}", f"{row.speedup:.2f}")
        table.add_row(row.work, row.peer, peer, f"{row.ours_us:,.1f}", f"{row.floor_us(bandwidth_gb_s):,.1f}", speedup)
    return table
