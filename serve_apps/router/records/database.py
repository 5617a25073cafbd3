"""Opens a SQLite file that only its owner can read."""

import sqlite3
from pathlib import Path

VERSION = 1
_LOCK_S = 5


def open_database(path: Path, schema: str) -> sqlite3.Connection:
    """Open or make the file, and run `schema`. Raises `sqlite3.Error` or `OSError`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)  # SQLite gives its journals the same mode.
    database = sqlite3.connect(path, timeout=_LOCK_S, check_same_thread=False)
    try:
        require_known_version(database)
        database.executescript(f"{schema}; PRAGMA user_version = {VERSION}")
    except BaseException:
        database.close()
        raise
    return database


def require_known_version(database: sqlite3.Connection) -> None:
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
        raise sqlite3.DatabaseError(f"it has version {version}, and this release reads up to {VERSION}")
