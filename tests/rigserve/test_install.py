"""Installed outside the checkout, as users install it. It needs the package index, or UV_OFFLINE and a warm cache."""

import subprocess
import sys
from pathlib import Path

import pytest

from rigserve.models import fetch_model
from tests.servers import SMOLLM, users_env

pytestmark = [pytest.mark.long, pytest.mark.engine]

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def run(folder, *command):
    env = users_env(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    return subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True, timeout=800)


def succeed(folder, *command):
    done = run(folder, *command)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_plans_and_the_serve_extra_runs_the_demo(tmp_path, source):
    fetch_model(SMOLLM)
    url = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        succeed(tmp_path, UV, "build", "--out-dir", tmp_path, ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()
    succeed(tmp_path, UV, "venv", "--python", sys.executable, "env")
    install = (UV, "pip", "install", "--python", "env", "--compile-bytecode", "--constraint", ROOT / "constraints.txt")

    succeed(tmp_path, *install, f"rigserve @ {url}")
    installed = {
        line.partition("==")[0] for line in succeed(tmp_path, UV, "pip", "freeze", "--python", "env").splitlines()
    }
    assert not installed & {"ray", "torch", "vllm"}
    rig = ROOT / "ray_configs/rigs/cmp8.yaml"
    assert "cmp-170hx" in succeed(tmp_path, "env/bin/rigserve", "configs", rig, "--model", "glm-5.3", "--out", "out")
    refused = run(tmp_path, "env/bin/rigserve", "demo", "--once")
    assert (refused.returncode, "`serve` extra" in refused.stderr) == (2, True)

    succeed(tmp_path, *install, f"rigserve[serve] @ {url}")
    assert "Paris" in succeed(tmp_path, "env/bin/rigserve", "demo", "--once")
