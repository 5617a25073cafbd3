"""Stores the Responses API's answers with their histories."""

import asyncio
import json
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from backports import zstd

from rigserve.common.files import state_folder
from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.router.records.database import open_database

_SCHEMA = (
    "PRAGMA auto_vacuum = FULL; CREATE TABLE IF NOT EXISTS responses (owner, id, response, input, UNIQUE (owner, id))"
)
_SETTINGS = "PRAGMA secure_delete = ON"
_WAIT_S = 30
_log = logging.getLogger("ray.serve")

Result = TypeVar("Result")


def responses_file() -> Path:
    return state_folder() / "responses.sqlite3"


class StoredResponse(NamedTuple):
    """Both fields are JSON, compressed with zstd. They stay so until they are needed, since they can be large."""

    response: bytes
    input: bytes

    @property
    def as_json(self) -> bytes:
        return zstd.decompress(self.response)

    @property
    def history(self) -> list[Any]:
        """Return every item of the conversation, up to the end of this response's output."""
        return [*json.loads(zstd.decompress(self.input)), *json.loads(self.as_json)["output"]]


def _not_found(response_id: str, param: str | None = None) -> APIError:
    return APIError(404, f"This key has no stored response with the id {response_id[:200]!r}.", param)


class ResponseStore:
    """Each row holds its whole conversation, so deleting or evicting one never breaks another."""

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self._path, self._limit_bytes = path, limit_bytes
        self._thread = ThreadPoolExecutor(1, "rigserve-responses")  # A slow disk then holds up nothing else.

    async def _transaction(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        def run() -> Result:
            with closing(open_database(self._path, _SCHEMA, _SETTINGS)) as database, database:
                return work(database)

        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._thread.submit(run)), _WAIT_S)
        except (sqlite3.Error, OSError) as error:
            _log.error("The store of responses, %s, has failed: %r", self._path, error)
            raise APIError(503, "The store of responses cannot be used now.", retry_after_s=5) from None

    async def put(self, owner: str, history: list[Any], response: dict[str, Any]) -> bool:
        """Store a response and evict the oldest beyond the limit. Return False if it is too large or the disk fails."""

        def insert(database: sqlite3.Connection) -> bool:
            packed = [zstd.compress(json.dumps(each).encode()) for each in (response, history)]
            if sum(map(len, packed)) > self._limit_bytes / 2:
                return False
            database.execute("INSERT OR REPLACE INTO responses VALUES (?, ?, ?, ?)", (owner, response["id"], *packed))
            oldest = "DELETE FROM responses WHERE rowid = (SELECT min(rowid) FROM responses)"
            while _used_bytes(database) > self._limit_bytes and database.execute(oldest).rowcount:
                pass
            return True

        try:
            return await self._transaction(insert)
        except APIError:
            return False

    async def get(self, owner: str, response_id: str, param: str | None = None) -> StoredResponse:
        query = "SELECT response, input FROM responses WHERE owner = ? AND id = ?"
        if row := await self._transaction(lambda database: database.execute(query, (owner, response_id)).fetchone()):
            return StoredResponse(*row)
        raise _not_found(response_id, param)

    async def delete(self, owner: str, response_id: str) -> None:
        query = "DELETE FROM responses WHERE owner = ? AND id = ?"
        if not await self._transaction(lambda database: database.execute(query, (owner, response_id)).rowcount):
            raise _not_found(response_id)


def _used_bytes(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)
