"""Records one row for each request. No fault of the disk reaches a request."""

import asyncio
import logging
import sqlite3
from collections import deque
from pathlib import Path
from typing import NamedTuple

from rigserve.common.files import state_folder
from rigserve.serve_apps.router.records.database import open_database

MAX_ROWS = 1_000_000
MAX_UNWRITTEN_ROWS = 100_000
WRITE_S = 0.25

_log = logging.getLogger("ray.serve")


class UsageRow(NamedTuple):
    """These are the columns of the table `requests`. Users store it, so none may be renamed."""

    id: str
    time: float
    """The request arrived this many seconds after the Unix epoch."""
    key: str
    model: str
    api: str
    status: int
    total_s: float
    input_tokens: int = 0
    """This includes the cached tokens."""
    cached_tokens: int = 0
    output_tokens: int = 0
    queue_s: float | None = None
    first_token_s: float | None = None
    """This counts from the request's arrival, and so includes `queue_s`."""
    decode_tok_s: float | None = None


_SCHEMA = f"PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS requests ({', '.join(UsageRow._fields)})"
_SETTINGS = "PRAGMA synchronous = NORMAL"
_INSERT = f"INSERT INTO requests ({', '.join(UsageRow._fields)}) VALUES ({', '.join('?' * len(UsageRow._fields))})"


def usage_file() -> Path:
    return state_folder() / "usage.sqlite3"


class UsageRecorder:
    """Holds rows in memory until a thread has written them. While the disk fails, the newest rows wait."""

    def __init__(self, path: Path, max_rows: int = MAX_ROWS) -> None:
        self._path, self._max_rows = path, max_rows
        self._unwritten: deque[UsageRow] = deque(maxlen=MAX_UNWRITTEN_ROWS)
        self._database: sqlite3.Connection | None = None
        self._writing = asyncio.Lock()
        self.is_writable = True

    def add(self, row: UsageRow) -> None:
        self._unwritten.append(row)

    async def write_forever(self) -> None:
        while True:
            await asyncio.sleep(WRITE_S if self.is_writable else 20 * WRITE_S)
            await self.flush()

    async def flush(self) -> None:
        async with self._writing:
            rows, self._unwritten = self._unwritten, deque(maxlen=MAX_UNWRITTEN_ROWS)
            if rows and not await asyncio.to_thread(self._write, rows):
                rows.extend(self._unwritten)
                self._unwritten = rows

    def _write(self, rows: deque[UsageRow]) -> bool:
        try:
            if self._database and not self._path.exists():  # The owner has deleted the record.
                self._close()
            self._database = self._database or open_database(self._path, _SCHEMA, _SETTINGS)
            with self._database as database:
                database.executemany(_INSERT, rows)
                oldest = "DELETE FROM requests WHERE rowid <= (SELECT max(rowid) FROM requests) - ?"
                database.execute(oldest, [self._max_rows])
        except (sqlite3.Error, OSError) as error:
            if self.is_writable:
                _log.error("Usage cannot be recorded in %s, and serving goes on: %s", self._path, error)
            self.is_writable = False
            self._close()
        else:
            self.is_writable = True
        return self.is_writable

    def _close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None
