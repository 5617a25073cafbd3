"""Read the small files that users supply, and write the files in a host's state folder."""

import errno
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import charset_normalizer
import filelock

from rigserve.common.errors import UserError, file_errors

STATE_VARIABLE = "RIGSERVE_STATE_DIR"
_LOCK_S = 30

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
"""What Linux, Notepad and PowerShell write. A wider choice misreads short files."""


def read_bytes(path: Path, limit: int) -> bytes:
    """Return a regular file's contents. Raise UserError if it is unreadable or larger than `limit` bytes."""
    try:
        mode = path.stat().st_mode
        # Opening a pipe that nobody writes to would wait for ever.
        if not stat.S_ISREG(mode):
            raise UserError(f"{path} is {'a folder' if stat.S_ISDIR(mode) else 'a pipe or a device'}, not a file")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > limit:
        raise UserError(f"{path} is larger than the limit of {limit // 1024} KiB; is it the right file?")
    return data


def read_text(path: Path, limit: int) -> str:
    # Colour codes look like noise to the detector, hence the threshold.
    matches = charset_normalizer.from_bytes(read_bytes(path, limit), cp_isolation=ENCODINGS, threshold=10)
    # It ranks by language, and would take a few rare Chinese characters in UTF-8 for cp1252.
    text = next((each for each in matches if each.encoding == "utf_8" and "\0" not in str(each)), matches.best())
    if text is None:
        raise UserError(f"{path} is not a text file")
    return str(text)


def parse_json(data: bytes, where: object) -> dict[str, Any]:
    """Parse a JSON object, or raise a UserError that names `where` as the source of the data."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise UserError(f"{where} must hold a JSON object")
    return value


def refuse_later_version(data: dict[str, Any], newest: int, where: object) -> None:
    """Raise UserError if a stored file's `version` is above the newest that this release reads."""
    if isinstance(version := data.get("version"), int) and version > newest:
        raise UserError(f"{where} has version {version}, and this release reads up to {newest}; upgrade rigserve")


def write_keeping_old(path: Path, data: bytes, keep: bool = True) -> None:
    """Write a file and make its folder. With `keep`, an existing file that differs is first renamed `NAME.old`."""
    with file_errors("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if keep and path.is_file() and path.read_bytes() != data:
            path.replace(f"{path}.old")
        path.write_bytes(data)


def state_folder() -> Path:
    """Return the folder in which this host keeps its state between runs. It may not exist yet."""
    return Path(os.environ.get(STATE_VARIABLE) or "~/.rigserve").expanduser()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep this host's other processes from changing a file in the state folder.

    A timeout on the lock becomes a UserError, and so does any OSError inside the block.
    """
    try:
        with filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_S):
            yield
    except filelock.Timeout:
        raise UserError(f"another process has held the lock of {path} for {_LOCK_S} s") from None
    except OSError as error:
        raise UserError(f"cannot keep {path}: {error.strerror}; set {STATE_VARIABLE} to a writable folder") from None


def sync_folder(folder: Path) -> None:
    """Write the folder's entries to disk, so that a rename or a deletion in it survives a power cut."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def save_durably(path: Path, text: str, mode: int = 0o600) -> None:
    """Replace the file atomically and sync it to disk, because a power cut often follows a GPU failure."""
    partial = path.with_name(f".{path.name}.partial")
    partial.touch(mode)
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    # The file's folder may be new as well, and so may those above it.
    for folder in path.absolute().parents:
        with suppress(PermissionError):
            sync_folder(folder)
