"""Stores the Responses API's answers with their histories. Every method waits for the disk, so call it in a thread."""

import json
import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from backports import zstd

from rigserve.common.files import state_folder
from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.router.records.database import open_database

_SCHEMA = """
    PRAGMA auto_vacuum = FULL; PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS responses (owner, id, response, input, UNIQUE (owner, id))"""
_LOCK_S = 30
_log = logging.getLogger("ray.serve")


def responses_file() -> Path:
    return state_folder() / "responses.sqlite3"


def _packed(value: Any) -> bytes:
    return zstd.compress(json.dumps(value).encode())


def _unpacked(data: bytes) -> Any:
    return json.loads(zstd.decompress(data))


def not_found(response_id: str, param: str | None = None) -> APIError:
    return APIError(404, f"This key has no stored response with the id {response_id[:200]!r}.", param)


class ResponseStore:
    """Each row holds its whole conversation, so deleting or evicting one never breaks another."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self._path, self._limit_bytes, self._lock = path, limit_bytes, threading.Lock()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        if not self._lock.acquire(timeout=_LOCK_S):
            raise APIError(503, "The store of responses is busy.", retry_after_s=5)
        try:
            with closing(open_database(self._path, _SCHEMA)) as database, database:
                yield database
        except (sqlite3.Error, OSError) as error:
            _log.error("The store of responses, %s, has failed: %s", self._path, error)
            raise APIError(503, "The store of responses cannot be used now.", retry_after_s=5) from None
        finally:
            self._lock.release()

    def put(self, owner: str, history: list[Any], response: dict[str, Any]) -> bool:
        """Store a response and evict the oldest beyond the limit. Return False if it is too large or the disk fails."""
        row = owner, response["id"], _packed(response), _packed(history)
        with suppress(APIError), self._transaction() as database:
            database.execute("INSERT OR REPLACE INTO responses VALUES (?, ?, ?, ?)", row)
            while _used_bytes(database) > self._limit_bytes:
                if database.execute("SELECT count(*) FROM responses").fetchone()[0] == 1:
                    database.rollback()
                    return False
                database.execute("DELETE FROM responses WHERE rowid = (SELECT min(rowid) FROM responses)")
            database.commit()
            return True
        return False

    def _row(self, owner: str, response_id: str, param: str | None) -> tuple[bytes, bytes]:
        with self._transaction() as database:
            query = "SELECT response, input FROM responses WHERE owner = ? AND id = ?"
            row: tuple[bytes, bytes] | None = database.execute(query, (owner, response_id)).fetchone()
        if row is None:
            raise not_found(response_id, param)
        return row

    def get(self, owner: str, response_id: str) -> bytes:
        """Return a response as JSON."""
        return zstd.decompress(self._row(owner, response_id, None)[0])

    def history(self, owner: str, response_id: str) -> list[Any]:
        """Return every item of the conversation, up to the end of that response's output."""
        response, history = map(_unpacked, self._row(owner, response_id, "previous_response_id"))
        return [*history, *response["output"]]

    def delete(self, owner: str, response_id: str) -> None:
        with self._transaction() as database:
            if not database.execute("DELETE FROM responses WHERE owner = ? AND id = ?", (owner, response_id)).rowcount:
                raise not_found(response_id)


def _used_bytes(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)
