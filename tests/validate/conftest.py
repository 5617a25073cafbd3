"""These fixtures run `rigserve validate` and read what it wrote."""

import json
import sys
from types import SimpleNamespace

import pytest

from rigserve.cli.main import run_command


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the `rigserve` command in this process, which saves each test the start-up time."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["rigserve", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            run_command()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err)

    return run


@pytest.fixture
def validate(cli, tmp_path):
    """Run the sections in `only` against a server. The result has each section's JSON as an attribute."""

    def run(server, only, *args, out="run"):
        done = cli("validate", server.url, "--out", tmp_path / out, "--only", only, *args)
        done.folder = tmp_path / out
        for file in done.folder.glob("*.json"):
            setattr(done, file.stem, json.loads(file.read_text()))
        return done

    return run
