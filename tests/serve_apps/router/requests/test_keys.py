"""Tests the loading of API keys."""

import logging
from pathlib import Path

import pytest

from rigserve.common.errors import UserError
from rigserve.serve_apps.router.requests.keys import ANYONE, KEYS_VARIABLE, Keyring, load_key_file

STORED = Path(__file__).parents[2] / "stored/keys-v1.yaml"
SECRET = "sample-7f3a9c1e5b2d4086"


@pytest.fixture(autouse=True)
def no_keys_from_the_shell(monkeypatch):
    monkeypatch.delenv(KEYS_VARIABLE, raising=False)


def name_of(ring, secret):
    return (key := ring.find([secret.encode()])) and key.name


def test_a_file_stored_with_a_release_still_opens():
    agents, web = load_key_file(STORED)
    assert (agents.name, agents.priority, agents.max_running, agents.max_queued) == ("agents", 1, 6, None)
    assert (web.key.get_secret_value(), web.max_queued, web.tokens_per_minute) == ("0012345678901234", 16, 200_000)
    assert SECRET not in f"{agents} {agents!r} {agents.model_dump_json()}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_on_windows_gives_the_same_keys(tmp_path, encoding):
    (path := tmp_path / "keys.yaml").write_bytes(STORED.read_text().replace("\n", " \r\n").encode(encoding))
    assert load_key_file(path) == load_key_file(STORED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S", "should be keys and values"),
        ("keys: [S]", r"line 1: keys\[0\]: should be keys and values"),
        ("keys: S", "should be a list"),
        ("keys:\n- S: me", "line 2.*unknown key"),
        ("keys:\n- {S: a, S: b}", "line 2.*given twice"),
        ("keys:\n- {name: a, key: *S}", "line 2.*alias"),
        ("keys:\n- {name: a, key: !S x, priority: S}", "priority"),
        ("keys:\n- {name: a, key: [S]}", "key"),
        ("keys:\n- {name: a, key: Bearer S}", "no space"),
        ("keys:\n- {name: a, key: \u201cS\u201d}", "ASCII"),
        ("keys:\n- {name: a, key: S, priorty: 1}", "did you mean priority"),
        ("keys:\n- {name: a, key: S}\n- {name: b, key: S}", "entries 1 and 2 have the same key"),
        ("keys:\n- {name: a, key: S}\n- {name: a, key: x}", "the same name"),
        ("keys:\n- {name: a}", "required"),
        ("keys:\n- {name: a, key: ab,S}", "line 2.*no value"),
        ("keys:\n- {name: a, key: S, max_running:6}", "line 2.*no value"),
        ("keys:\n- {name: a, key: S, tokens_per_minute: 200,000}", "line 2.*no value"),
        ("version: 2\nkeys: []", "version"),
        ("", "is empty"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is(tmp_path, text, message):
    (path := tmp_path / "keys.yaml").write_text(text.replace("S", SECRET))
    with pytest.raises(UserError, match=message) as error:
        load_key_file(path)
    assert SECRET[-8:] not in str(error.value)


def test_keys_come_from_the_environment_and_the_file_together(monkeypatch):
    assert Keyring(None).find([]) is ANYONE
    monkeypatch.setenv(KEYS_VARIABLE, " one, two,\r\n")
    ring = Keyring(str(STORED))
    found = [name_of(ring, secret) for secret in ("one", "two", SECRET, SECRET[:-1], "", "-")]
    assert found == ["env-1", "env-2", "agents", None, None, None]


@pytest.mark.parametrize("text", [",", " ", "two words"])
def test_a_variable_that_holds_no_keys_does_not_open_the_router(monkeypatch, text):
    monkeypatch.setenv(KEYS_VARIABLE, text)
    with pytest.raises(UserError, match=KEYS_VARIABLE):
        Keyring(None)


def test_a_broken_or_missing_file_keeps_the_keys_and_an_empty_list_shuts_everyone_out(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(STORED.read_text())
    ring = Keyring(str(path))
    for spoil in (lambda: path.write_text("keys: ["), path.unlink):
        spoil()
        ring.reload()
        assert (name_of(ring, SECRET), ring.file_is_valid) == ("agents", False)
    path.write_text("keys: []")
    ring.reload()
    assert (name_of(ring, SECRET), ring.file_is_valid) == (None, True)


@pytest.mark.parametrize(
    ("mode", "folder_mode", "secret", "warning"),
    [
        (0o644, 0o1777, SECRET, None),
        (0o602, 0o700, SECRET, "Other users can write"),
        (0o660, 0o700, SECRET, "Other users can write"),
        (0o600, 0o777, SECRET, "Any user can write the folder"),
        (0o600, 0o700, "zq9", "has under 16 characters"),
    ],
)
def test_an_unsafe_file_loads_with_a_warning(tmp_path, mode, folder_mode, secret, warning):
    (path := tmp_path / "keys.yaml").write_text(f"keys: [{{name: a, key: {secret}}}]")
    path.chmod(mode), tmp_path.chmod(folder_mode)
    ring = Keyring(str(path))
    assert name_of(ring, secret) == "a"
    assert [warning in text and secret not in text.replace(str(path), "") for text in ring.warnings] == [True] * bool(
        warning
    )


def test_short_keys_in_the_environment_and_a_file_that_becomes_unsafe_are_warned_of(tmp_path, monkeypatch):
    monkeypatch.setenv(KEYS_VARIABLE, f"a,{SECRET}x,b")
    monkeypatch.setattr(logging.getLogger("ray.serve"), "warning", (logged := []).append)
    (path := tmp_path / "keys.yaml").write_text("keys: []")
    ring = Keyring(str(path))
    path.write_text(STORED.read_text()), path.chmod(0o666)
    ring.reload()
    short, writable = logged
    assert short.startswith(f"Keys 1, 3 of {KEYS_VARIABLE} have under")
    assert writable.startswith(f"Other users can write {path}")
