"""Format a GPU benchmark's timings as JSON or as a table."""

from importlib.metadata import version
from typing import Any

import torch
from rich.table import Table

from rigserve.patches.tuning.timing import KernelTiming
from rigserve.report.rows import tabulate


def as_json(rows: list[KernelTiming], bandwidth_gb_s: float) -> dict[str, Any]:
    return {
        "card": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("rigserve", "vllm", "torch", "triton")},
        "bandwidth_gb_s": bandwidth_gb_s,
        "rows": [row._asdict() | {"speedup": row.speedup, "floor_us": row.floor_us(bandwidth_gb_s)} for row in rows],
    }


def as_table(rows: list[KernelTiming], bandwidth_gb_s: float) -> Table:
    cells = []
    for row in rows:
        peer, speedup = ("cannot run", "-") if row.peer_us is None else (f"{row.peer_us:,.1f}", f"{row.speedup:.2f}")
        cells.append((row.work, row.peer, peer, f"{row.ours_us:,.1f}", f"{row.floor_us(bandwidth_gb_s):,.1f}", speedup))
    columns = ("Work", "Peer", ">Peer, µs", ">Ours, µs", ">Floor, µs", ">Speed-up")
    caption = f"The floor is the time to move the data at {bandwidth_gb_s:,.0f} GB/s, this card's rate in a copy."
    return tabulate(columns, cells, title=f"Measured on {torch.cuda.get_device_name()}", caption=caption)
