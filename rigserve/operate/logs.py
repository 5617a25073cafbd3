"""Merge every host's logs, and write a bundle of them without prompts or keys for a bug report."""

import io
import json
import re
import tarfile
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from rigserve.cluster.host.logs import LogLine, read_logs
from rigserve.common.errors import file_errors

_SECRETS = re.compile(
    r"(?i)\b(?:hf_[a-z0-9]{20,}|sk-[\w-]{8,})|(?:bearer |(?:api.?key|[_-]token|secret|password)\W{1,4})\S+"
)
_PREFIX = re.compile(r"(?:\(\w+ pid=\d+\) )?(?:[A-Z]{4,8} [\d-]+ [\d:,]+ (?:\[[\w./]+:\d+\] )?)?")
_HARMLESS = re.compile(
    r'Traceback \(most recent call last\):| +File "[\w./-]+\.py", line \d+, in [\w<>]+|[\w.]+Error(?=:|$)'
)


def _read_here() -> list[LogLine]:
    import ray

    return read_logs(Path(ray._private.worker._global_node.get_logs_dir_path()))


def cluster_logs() -> dict[str, list[LogLine]]:
    """Return the log lines of every joined host, by its name."""
    from rigserve.cluster.runtime.survey import ask_each, joined_nodes

    asked = {node.host.name: (node,) for node in joined_nodes()}
    answers = ask_each(_read_here, asked)
    errors = answers.errors.items()
    return answers | {
        name: [LogLine(time.time(), "rigserve", f"This host gave no logs: {why}.")] for name, why in errors
    }


def last_session_logs() -> dict[str, list[LogLine]]:
    """Return the log lines of this host's last Ray session, for use when no cluster is up."""
    from ray._common.utils import get_default_ray_temp_dir

    return {"here": read_logs(Path(get_default_ray_temp_dir()) / "session_latest/logs")}


def _redacted(line: LogLine) -> LogLine:
    """Reduce a line of the engine or the router to its prefix, and any traceback frame or error name.

    Only those processes see a request's text, and any of their messages may quote it.
    """
    if line.source.startswith(("engine", "router")):
        prefix = _PREFIX.match(line.text)
        assert prefix
        kept = _HARMLESS.match(line.text, prefix.end())
        return line._replace(text=prefix[0] + (kept[0] if kept else "[withheld]" * bool(prefix[0])))
    return line


def merged(logs: Mapping[str, Iterable[LogLine]]) -> Iterator[str]:
    """Yield the lines of all hosts in order of time, formatted for a terminal."""
    lines = sorted(((line, host) for host, own in logs.items() for line in own), key=lambda pair: pair[0].time_s)
    for line, host in lines:
        # A log may quote a client's words, whose control characters must not reach the terminal.
        if text := "".join(each if each.isprintable() else " " for each in line.text):
            yield f"{datetime.fromtimestamp(line.time_s):%m-%d %H:%M:%S} {host} {line.source} | {text}"


def write_bundle(path: Path, logs: Mapping[str, Iterable[LogLine]], facts: Mapping[str, Any]) -> None:
    """Write a new .tar.gz with the redacted logs, and one JSON file for each entry of `facts`."""
    files = {f"{name}.json": json.dumps(_scrubbed(value), indent=2) for name, value in facts.items()}
    files["logs.txt"] = _scrubbed("\n".join(merged({host: map(_redacted, own) for host, own in logs.items()})))
    with file_errors("write", path), tarfile.open(path, "x:gz") as archive:
        for name, text in files.items():
            entry, data = tarfile.TarInfo(f"rigserve-bundle/{name}"), f"{text}\n".encode()
            entry.size, entry.mtime = len(data), int(time.time())
            archive.addfile(entry, io.BytesIO(data))


def _scrubbed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _scrubbed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_scrubbed, value))
    return _SECRETS.sub("[secret]", value) if isinstance(value, str) else value
