"""Opens a SQLite file that only its owner can read."""

import sqlite3
from pathlib import Path

VERSION = 1
_LOCK_S = 5


def open_database(path: Path, schema: str, settings: str) -> sqlite3.Connection:
    """Open the file with `settings`, and run `schema` if it is new. Raises `sqlite3.Error` or `OSError`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch(0o600)  # SQLite gives its journals the same mode.
    database = sqlite3.connect(path, timeout=_LOCK_S, check_same_thread=False)
    try:
        database.executescript(settings)
        if not known_version(database):  # Otherwise nothing is written, so a full disk can still be read.
            database.executescript(f"{schema}; PRAGMA user_version = {VERSION}")
    except BaseException:
        database.close()
        raise
    return database


def known_version(database: sqlite3.Connection) -> int:
    """Return the file's version, which is 0 for a new one. Raise `sqlite3.Error` if a later release wrote it."""
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
        raise sqlite3.DatabaseError(f"it has version {version}, and this release reads up to {VERSION}")
    return int(version)
