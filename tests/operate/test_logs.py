"""Test the merged logs, the bundle for bug reports, and the systemd units."""

import os
import shutil
import subprocess
import tarfile
from datetime import datetime

import pytest

from rigserve.cluster.host.logs import read_logs
from rigserve.common.errors import UserError
from rigserve.configs.units import units
from rigserve.operate.logs import merged, write_bundle

RANK = """\
:actor_name:Rank
(Worker pid=7) INFO 12-31 23:59:58 [loader.py:1] loading with hf_token=hf_abcdefghijklmnopqrstuvwxyz
(Worker pid=7) ERROR 01-01 00:00:03 [worker.py:2] CUDA error
  and its second line
"""
ENGINE = """\
:actor_name:ServeReplica:rigserve:Engine
INFO 01-01 00:00:01 [logger.py:3] Received request: my diary \x1b]0;title\x07
ERROR 01-01 00:00:04 [core.py:9]   File "/lib/core.py", line 12, in step
ERROR 01-01 00:00:04 [core.py:9] ValueError: my diary
my diary goes on
"""


@pytest.fixture
def logs(tmp_path, monkeypatch):
    (kernel := tmp_path / "kern.log").write_text("2026-01-01T00:00:02 rig kernel: NVRM: Xid (PCI:0000:02:00): 79, gone")
    monkeypatch.setenv("RIGSERVE_KERNEL_LOG", str(kernel))
    for name, text in {"worker-a-01-7.out": RANK, "worker-b-01-8.out": ENGINE, "worker-c-01-9.out": "idle"}.items():
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (datetime(2026, 1, 1, 1).timestamp(),) * 2)
    return {"rig": read_logs(tmp_path)}


def test_ranks_and_xids_are_merged_by_time_across_a_new_year(logs):
    lines = list(merged(logs))
    assert [line.split()[3] for line in lines] == ["rank", "engine", "xid", "rank", "rank", *["engine"] * 3]
    assert "\x1b" not in "".join(lines)


def test_a_bundle_keeps_causes_and_holds_no_prompt_or_key(logs, tmp_path):
    write_bundle(path := tmp_path / "bundle.tar.gz", logs, {"status": {"notes": ["Bearer opensesame"]}})
    with tarfile.open(path) as archive:
        text = "".join(archive.extractfile(member).read().decode() for member in archive)
    assert not [secret for secret in ("diary", "abcdefg", "opensesame") if secret in text]
    assert all(kept in text for kept in ("CUDA error", "Xid", "line 12, in step", "ValueError"))
    with pytest.raises(UserError, match="exists"):
        write_bundle(path, logs, {})


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_units(tmp_path):
    for name, text in units("rig", "~/bin/rigserve node start", "192.0.2.1:6379").items():
        (tmp_path / name).write_bytes(text)
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
