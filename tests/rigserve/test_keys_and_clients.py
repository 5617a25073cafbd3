"""Tests `rigserve keys`, and the settings that `rigserve connect` writes."""

import json
import subprocess
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rigserve.cli.main import app
from rigserve.common.errors import UserError
from rigserve.configs.clients import WRITERS, Connection
from rigserve.serve_apps.router.requests.keys import KEYS_VARIABLE, Keyring, load_key_file

STORED = Path(__file__).parents[1] / "serve_apps/stored"
A, B = "{name: a, key: 0012345678901234}", "{name: b, key: 0012345678901235}"
FILES = {
    "stored": (STORED / "keys-v1.yaml").read_text(),
    "block": "keys:\n- name: a  # first\n  key: 0012345678901234\n# second\n-\n  name: b\n  key: x\nversion: 1  # last",
    "flow": f"keys: [{A},\n  {B},]  # both\n",
    "json": json.dumps({"keys": [{"name": "a", "key": "x"}]}),
    "empty": "keys: []  # none yet\n",
}


@pytest.fixture(autouse=True)
def no_keys_from_the_shell(monkeypatch):
    monkeypatch.delenv(KEYS_VARIABLE, raising=False)


def keys(path, *args):
    return CliRunner().invoke(app, ["keys", *args, "--key-file", str(path)], catch_exceptions=False).stdout


def test_a_new_file_is_private_and_holds_only_a_hash(tmp_path):
    name = "no: [bold]é #1"
    secret = keys(path := tmp_path / "new/keys.yaml", "add", name, "--role", "monitor", "--max-running", "2").strip()
    found = Keyring(str(path)).find([secret.encode()])
    assert (found.name, found.role, found.max_running, path.stat().st_mode & 0o777) == (name, "monitor", 2, 0o600)
    assert secret not in path.read_text()
    assert name in keys(path, "list")
    assert found.sha256 not in keys(path, "list") + keys(path, "list", "--json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("kind", FILES)
def test_adding_and_removing_leave_the_other_entries_and_the_comments(tmp_path, kind, encoding):
    (path := tmp_path / "keys.yaml").write_bytes(FILES[kind].replace("\n", "\r\n").encode(encoding))
    before = load_key_file(path)
    keys(path, "add", "new")
    assert load_key_file(path)[:-1] == before
    assert path.read_text().count("#") == FILES[kind].count("#")
    for key in before:
        keys(path, "remove", key.name)
    assert [key.name for key in load_key_file(path)] == ["new"]
    keys(path, "remove", "new")
    keys(path, "add", "again")
    assert [key.name for key in load_key_file(path)] == ["again"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["add", "a"], "already has"),
        (["add", "c", "--priority", "101"], "--priority"),
        (["add", "c" * 65], "NAME"),
        (["remove", "aa"], "did you mean a"),
        (["remove", "a"], "anchors"),
    ],
)
def test_a_refused_edit_changes_nothing(tmp_path, args, message):
    (path := tmp_path / "keys.yaml").write_text(text := f"keys:\n- &a {A}\n- {{<<: *a, name: b, key: x}}\n")
    with pytest.raises(UserError, match=message):
        keys(path, *args)
    assert path.read_text() == text


def test_hashed_keys_stored_with_a_release_still_open():
    ring = Keyring(str(STORED / "keys-v1-hashed.yaml"))
    found = [ring.find([f"sample-{name}-0123456789".encode()]) for name in ("agents", "monitor")]
    assert [(key.name, key.role) for key in found] == [("agents", "user"), ("prometheus", "monitor")]


RIG = Connection("http://rig:8000", 'it\'s "$(touch x)" 😀\\', 500_000, 1800, needs_key=True)


@pytest.mark.parametrize(
    ("client", "wanted"),
    [
        ("claude-code", {"ANTHROPIC_MODEL": RIG.model, "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "500000"}),
        ("aider", {"AIDER_MODEL": f"openai/{RIG.model}", "AIDER_TIMEOUT": "2800"}),
        ("open-webui", {"OPENAI_API_BASE_URL": "http://rig:8000/v1"}),
    ],
)
def test_shell_settings_keep_the_models_name_as_text_and_take_the_users_key(tmp_path, client, wanted):
    env = {"HOME": str(tmp_path), "RIGSERVE_API_KEY": "a key"}
    script = f"{WRITERS[client](RIG).text}\n/usr/bin/env"
    printed = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    found = dict(line.split("=", 1) for line in printed.stdout.splitlines())
    assert wanted.items() <= found.items()
    assert (list(found.values()).count("a key"), (tmp_path / "x").exists()) == (2, False)


def test_config_files_parse_and_hold_the_context():
    codex, opencode = tomllib.loads(WRITERS["codex"](RIG).text), json.loads(WRITERS["opencode"](RIG).text)
    assert (codex["model"], codex["model_context_window"]) == (RIG.model, 500_000)
    assert opencode["provider"]["rigserve"]["models"][RIG.model]["limit"]["context"] == 500_000
    assert "env_key" not in WRITERS["codex"](RIG._replace(needs_key=False)).text
