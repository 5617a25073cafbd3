"""Read the router's record of use, without Ray and without disturbing a router that is writing it."""

import sqlite3
from contextlib import closing
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

from rigserve.common.errors import UserError
from rigserve.serve_apps.router.records.database import known_version
from rigserve.serve_apps.router.records.usage import UsageRow

Rows = list[dict[str, Any]]

TOTALS = ("day", "key", "requests", "failed", "cancelled", "input_tokens", "cached_tokens", "output_tokens")
_CHOSEN = "time >= :since AND (:key IS NULL OR key = :key)"
_TOTALS = f"""
    SELECT date(time, 'unixepoch', 'localtime') AS day, key, count(*), sum(status NOT IN (200, 499)), sum(status = 499),
        sum(input_tokens), sum(cached_tokens), sum(output_tokens)
    FROM requests WHERE {_CHOSEN} GROUP BY day, key ORDER BY day, key"""
_REQUESTS = f"SELECT {', '.join(UsageRow._fields)} FROM requests"


class UsageRecord:
    def __init__(self, path: Path, days: int, key: str | None) -> None:
        """The reports cover the last `days` local days, with today, and only `key` if it is given."""
        since = datetime.combine(date.today() - timedelta(days - 1), time()).timestamp()
        self._path, self._chosen = path, {"since": since, "key": key}

    def totals(self) -> Rows:
        return [dict(zip(TOTALS, row, strict=True)) for row in self._query(_TOTALS)]

    def slowest(self, count: int) -> Rows:
        """Return the requests that waited longest for a first token, or that ended without one after as long."""
        query = f"{_REQUESTS} WHERE {_CHOSEN} ORDER BY coalesce(first_token_s, total_s) DESC LIMIT :count"
        return list(map(_request, self._query(query, count=count)))

    def request(self, request_id: str) -> Rows:
        if not (rows := self._query(f"{_REQUESTS} WHERE id = :id", id=request_id.strip())):
            raise UserError(f"{self._path} has no request {request_id!r}")
        return list(map(_request, rows))

    def _query(self, query: str, **values: object) -> list[tuple[Any, ...]]:
        if not self._path.is_file():
            raise UserError(f"there is no record of use at {self._path}; run this on the head, after a first request")
        try:
            with closing(sqlite3.connect(f"{self._path.absolute().as_uri()}?mode=ro", uri=True)) as database:
                known_version(database)
                return database.execute(query, self._chosen | values).fetchall()
        except sqlite3.Error as error:
            raise UserError(f"cannot read the record of use at {self._path}: {error}") from None


def _request(values: tuple[Any, ...]) -> dict[str, Any]:
    row = UsageRow(*values)
    rounded = {name: round(value, 3) if isinstance(value, float) else value for name, value in row._asdict().items()}
    return rounded | {"time": datetime.fromtimestamp(row.time).astimezone().isoformat(timespec="seconds")}
