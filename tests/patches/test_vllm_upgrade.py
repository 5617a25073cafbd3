"""An upgrade of vLLM fails here if it changes anything that rigserve overrides or rebinds."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import users_env

pytestmark = pytest.mark.engine

RECORDED = json.loads(Path(__file__).with_name("vllm_overrides.json").read_text(encoding="utf-8"))


def to_reread(recorded, installed):
    lines = []
    for name in sorted(recorded.keys() | installed.keys()):
        before, now = recorded.get(name), installed.get(name)
        if not before or not now or before["sha256"] != now["sha256"]:
            change = "has changed" if before and now else "is newly overridden" if now else "is no longer overridden"
            lines.append(f"{name} {change}: reread {', '.join((now or before)['ours'])}")
    return lines


@pytest.fixture(scope="module")
def installed():
    command = [sys.executable, "-m", "scripts.vllm_overrides"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=users_env(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def test_vllm_is_as_we_last_read_it(installed):
    if lines := to_reread(RECORDED, installed):
        pytest.fail("\n".join([*lines, "Then run `make overrides`."]), pytrace=False)


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("vllm.v1.core.sched.scheduler:Scheduler.schedule", "PipelineScheduler.schedule"),
        ("vllm.v1.worker.gpu.model_runner:PPHandler", "GlooHandler"),
    ],
)
def test_a_change_in_vllm_names_our_code(installed, name, ours):
    changed = installed | {name: installed[name] | {"sha256": "another"}}
    gone = {key: entry for key, entry in installed.items() if key != name}
    for upgraded in (changed, gone):
        [line] = to_reread(installed, upgraded)
        assert line.startswith(name) and line.endswith(ours)
