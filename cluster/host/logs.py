"""Read a host's rank, replica and kernel logs as lines with wall-clock times."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from rigserve.cluster.host.xids import read_xids

_FILES, _TAIL_BYTES, _LINE_CHARS = 200, 256 << 10, 2000
_STAMP = re.compile(r"^(?:\([^)]*\) )?[A-Z]+ (?:\d{4}-)?(\d\d-\d\d \d\d:\d\d:\d\d)(?:,(\d{3}))? ")
_ACTORS = {"Rank": "rank", "ServeReplica:rigserve:Engine": "engine", "ServeReplica:rigserve:Router": "router"}


class LogLine(NamedTuple):
    time_s: float
    source: str
    """This is `xid`, `serve`, or one of `router`, `engine` and `rank` followed by a process id."""
    text: str


def _source(path: Path) -> str | None:
    """Return the role and process id of the worker that wrote the file, or None if it is not one of ours.

    A rotated file has no heading, so every file of the same worker is searched for the actor's name.
    """
    pid = path.name.partition(".")[0].rpartition("-")[2]
    for each in path.parent.glob(f"{path.name.partition('.')[0]}.*"):
        with each.open("rb") as file:
            actor = re.search(r"^:actor_name:(.*)", file.read(4096).decode(errors="replace"), re.MULTILINE)
        if actor:
            return next((f"{role} {pid}" for name, role in _ACTORS.items() if actor[1].startswith(name)), None)
    return f"engine {pid}" if path.suffix[1:].isdigit() else None


def _lines(path: Path, source: str) -> Iterator[LogLine]:
    """Yield the file's last lines. A line with no time stamp takes that of the line before it."""
    written = datetime.fromtimestamp(path.stat().st_mtime)
    with path.open("rb") as file:
        cut = file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        texts = re.sub(r"\x1b\[[\d;]*m", "", file.read().decode(errors="replace")).splitlines()[bool(cut) :]

    def time_of(text: str) -> float | None:
        # vLLM leaves out the year, so a stamp that would be in the future is from the one before.
        for year in (written.year, written.year - 1) if (stamp := _STAMP.match(text)) else ():
            with suppress(ValueError):
                assert stamp
                time_s = datetime.fromisoformat(f"{year}-{stamp[1]}.{stamp[2] or 0}").timestamp()
                if time_s < written.timestamp() + 86_400:
                    return time_s
        return None

    times = list(map(time_of, texts))
    last_s = next(filter(None, times), written.timestamp())
    for text, time_s in zip(texts, times, strict=True):
        last_s = time_s or last_s
        if text.strip() and not text.startswith((":job_id:", ":actor_name:", ":task_name:")):
            yield LogLine(last_s, source, text[:_LINE_CHARS])


def read_logs(folder: Path) -> list[LogLine]:
    """Return every Xid, and the last 256 KiB of each of the newest 200 files in Ray's log folder."""
    lines = [LogLine(xid.time_s, "xid", xid.line) for xid in read_xids() or ()]
    found = []
    for path in chain(folder.glob("worker-*"), folder.glob("serve/controller_[0-9]*")):
        with suppress(OSError):  # Rotation may have removed it.
            if source := "serve" if path.parent != folder else _source(path):
                found.append((path.stat().st_mtime, path, source))
    for _, path, source in sorted(found)[-_FILES:]:
        with suppress(OSError):
            lines += _lines(path, source)
    return lines
