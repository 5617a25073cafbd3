"""Tests the record of use with its command, and the store of responses."""

import asyncio
import csv
import io
import json
import os
import shutil
import sqlite3
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rigserve.cli.main import app
from rigserve.common.errors import UserError
from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.router.records import usage as usage_module
from rigserve.serve_apps.router.records.responses import ResponseStore
from rigserve.serve_apps.router.records.usage import UsageRecorder, UsageRow

STORED = Path(__file__).parents[2] / "stored"
ODD_NAME = '=cmd|"x", [bold]\x1b[2J'


def row(number, key="a", status=200, days_ago=0):
    return UsageRow(
        f"req_{number}", time.time() - 86_400 * days_ago, key, "m", "chat", status, 1.0, 10, 4, 3, 0, number
    )


def write(recorder, *rows):
    for each in rows:
        recorder.add(each)
    asyncio.run(recorder.flush())


def usage(path, *flags):
    return CliRunner().invoke(app, ["usage", "--file", str(path), *flags], catch_exceptions=False).stdout


def ids_in(path):
    return sorted(each["id"] for each in json.loads(usage(path, "--slow", "--limit", "9999", "--json"))["requests"])


def test_usage_is_summed_by_key_and_day_and_names_stay_text(tmp_path):
    rows = row(1), row(2, status=499), row(3, status=429), row(4, days_ago=2), row(5, ODD_NAME), row(6, days_ago=40)
    write(UsageRecorder(path := tmp_path / "a b?.sqlite3"), *rows)
    totals = [list(each.values())[1:] for each in json.loads(usage(path, "--json"))["totals"]]
    assert totals == [["a", 1, 0, 0, 10, 4, 3], [ODD_NAME, 1, 0, 0, 10, 4, 3], ["a", 3, 1, 1, 30, 12, 9]]
    assert [line[1] for line in csv.reader(io.StringIO(usage(path, "--csv")))] == ["key", "a", f"'{ODD_NAME}", "a"]
    assert '=cmd|"x", [bold]\\x1b[2J' in usage(path)
    slow = json.loads(usage(path, "--slow", "--key", "a", "--limit", "2", "--json"))["requests"]
    assert [each["id"] for each in slow] == ["req_4", "req_3"]
    assert "req_6" in usage(path, "--request", "req_6")
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_oldest_rows_go_beyond_the_limit_and_a_deleted_file_is_made_again(tmp_path):
    write(recorder := UsageRecorder(path := tmp_path / "usage", max_rows=3), *map(row, range(5)))
    assert ids_in(path) == ["req_2", "req_3", "req_4"]
    for file in tmp_path.iterdir():
        file.unlink()
    write(recorder, row(7))
    assert ids_in(path) == ["req_7"]


def test_rows_wait_while_the_disk_is_full(tmp_path, monkeypatch):
    recorder = UsageRecorder(path := tmp_path / "usage")
    with monkeypatch.context() as patch:
        patch.setattr(usage_module, "_SETTINGS", "PRAGMA max_page_count = 2")
        write(recorder, *map(row, range(500)))
        assert not recorder.is_writable
    write(recorder, row(500))
    assert (recorder.is_writable, len(ids_in(path))) == (True, 501)


def test_a_record_that_cannot_be_read_is_named_and_left_alone(tmp_path):
    (broken := tmp_path / "broken").write_text("not a database, but long enough to be taken for one " * 9)
    sqlite3.connect(later := tmp_path / "later").execute("PRAGMA user_version = 2").connection.close()
    for path, message in [(broken, "not a database"), (later, "version 2")]:
        before = path.read_bytes()
        write(recorder := UsageRecorder(path), row(1))
        assert (recorder.is_writable, path.read_bytes()) == (False, before)
        with pytest.raises(UserError, match=message):
            usage(path)
    with pytest.raises(UserError, match="run this on the head"):
        usage(tmp_path / "none")


def response(name, text="Hello"):
    return {"id": name, "output": [{"role": "assistant", "content": text}]}


def put(store, name, history=(), owner="a", text="Hello"):
    return asyncio.run(store.put(owner, list(history), response(name, text)))


def test_a_response_is_its_owners_alone_and_outlasts_a_restart_until_it_is_deleted(tmp_path):
    path = tmp_path / "responses"
    assert put(ResponseStore(path, 10**6), "one", ["Hi"])
    store = ResponseStore(path, 10**6)
    for attempt in (store.get, store.delete):
        with pytest.raises(APIError, match="no stored response"):
            asyncio.run(attempt("b", "one"))
    assert put(store, "one", owner="b", text="Mine")
    before, stored = path.read_bytes(), asyncio.run(store.get("a", "one"))
    assert (stored.history, path.read_bytes()) == (["Hi", *response("one")["output"]], before)
    asyncio.run(store.delete("a", "one"))
    assert stored.response not in path.read_bytes()


def test_the_store_keeps_to_its_size_and_one_that_is_too_large_evicts_nothing(tmp_path):
    store = ResponseStore(path := tmp_path / "responses", 200_000)
    for number in range(8):
        assert put(store, str(number), [os.urandom(50_000).hex()])
        assert path.stat().st_size <= 200_000
    assert not put(store, "large", [os.urandom(110_000).hex()])
    assert json.loads(asyncio.run(store.get("a", "5")).as_json) == response("5")
    with pytest.raises(APIError):
        asyncio.run(store.get("a", "4"))
    assert not put(ResponseStore(path / "below a file", 10**6), "one")


def test_files_stored_with_a_release_still_open(tmp_path):
    usage_file, responses = (shutil.copy(STORED / f"{name}-v1.sqlite3", tmp_path) for name in ("usage", "responses"))
    (stored,) = json.loads(usage(usage_file, "--request", "req_1", "--json"))["requests"]
    assert [stored[name] for name in UsageRow._fields[2:]] == ["agents", "glm", "chat", 200, 9, 100, 64, 20, 1, 2, 2.5]
    continued = asyncio.run(ResponseStore(Path(responses), 10**6).get("owner", "resp_1"))
    assert continued.history == ["Hi", *response("resp_1")["output"]]
