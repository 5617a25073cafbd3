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
SOURCES = ["wheel", "sdist", "git"]


def run(folder, *command):
    env = users_env(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    return subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True, timeout=800)


def succeed(folder, *command):
    done = run(folder, *command)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def install(folder, *requirements):
    options = ("--python", "env", "--compile-bytecode", "--constraint", ROOT / "constraints.txt")
    succeed(folder, UV, "pip", "install", *options, "--reinstall-package", "rigserve", *requirements)


def working_folder(folder):
    """The folder has a new environment, and modules that are named like rigserve's source folders."""
    succeed(folder, UV, "venv", "--python", sys.executable, "env")
    for name in ("cluster", "patches", "placement", "serve_apps"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('the {name}.py of the user was imported')\n")
    return folder


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    built = tmp_path_factory.mktemp("built")
    succeed(built, UV, "build", "--sdist", "--wheel", "--out-dir", built, ROOT)
    [wheel], [sdist] = built.glob("*.whl"), built.glob("*.tar.gz")
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{ROOT.as_uri()}"}


@pytest.fixture(scope="module")
def with_serve_extra(tmp_path_factory):
    """The sources take turns in one environment, since installing vLLM takes minutes."""
    fetch_model(SMOLLM)
    return working_folder(tmp_path_factory.mktemp("serve"))


@pytest.mark.parametrize("source", SOURCES)
def test_the_base_install_adds_one_package_and_plans_without_torch(tmp_path, urls, source):
    install(working_folder(tmp_path), f"rigserve @ {urls[source]}")
    frozen = succeed(tmp_path, UV, "pip", "freeze", "--python", "env")
    assert not {line.partition("==")[0] for line in frozen.splitlines()} & {"ray", "torch", "vllm"}
    [record] = tmp_path.glob("env/lib/*/site-packages/rigserve-*.dist-info/RECORD")
    roots = {line.partition("/")[0] for line in record.read_text().splitlines()}
    assert roots == {"..", "rigserve", record.parent.name}  # The first holds the command.

    rig = ROOT / "ray_configs/rigs/cmp8.yaml"
    assert "cmp-170hx" in succeed(tmp_path, "env/bin/rigserve", "configs", rig, "--model", "glm-5.3", "--out", "out")
    refused = run(tmp_path, "env/bin/rigserve", "demo", "--once")
    assert (refused.returncode, "`serve` extra" in refused.stderr) == (2, True)


@pytest.mark.parametrize("source", SOURCES)
def test_the_serve_extra_runs_the_demo(with_serve_extra, urls, source):
    install(with_serve_extra, f"rigserve[serve] @ {urls[source]}")
    assert "Paris" in succeed(with_serve_extra, "env/bin/rigserve", "demo", "--once")
