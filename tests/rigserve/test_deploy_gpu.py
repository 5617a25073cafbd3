"""`probe`, `node start` and `serve deploy` on a real card. `node start` takes Ray's usual ports, so run this alone."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import torch
import yaml

from cluster.node import RECORD_VARIABLE
from tests.namespaces import checked
from tests.servers import RIGSERVE, START_S, Api, rigserve, users_env, wait_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card"),
]

SERVE = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]


def ours(home):
    """The cluster's processes, which outlive the command that started them."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            env = process.environ()
            found += [process] * (RECORD_VARIABLE in env and env.get("RAY_TMPDIR") == str(home))
    return found


@pytest.fixture
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("h")
    yield folder
    for process in ours(folder):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def test_a_deployed_rank_is_on_the_planned_card(home):
    env = {"HOME": str(home), "RAY_TMPDIR": str(home), "SPT_NOENV": "1"}
    assert rigserve("checkpoint", "sample", home / "glm", "--real-attention").returncode == 0
    (host,) = yaml.safe_load(rigserve("probe").stdout)["hosts"]
    (home / "rig.yaml").write_text(
        yaml.safe_dump({"hosts": [host | {"address": "127.0.0.1", "memory_utilization": 0.1}]})
    )
    options = ("--model", home / "glm", "--tp", 1, "--layers", 8, "--kv-cache", "int8", "--context", 8192)
    assert rigserve("configs", home / "rig.yaml", *options, "--out", home).returncode == 0

    checked([*RIGSERVE, "node", "start", "--head", "--rig", home / "rig.yaml"], 120, users_env(**env))
    client = users_env(**env, RAY_AUTH_MODE="token")
    checked([*SERVE, "deploy", home / "glm.yaml"], 120, client)
    api = Api("http://127.0.0.1:8000")

    def healthy():
        with suppress(httpx.HTTPError):
            return api.http.get("/health", timeout=5).is_success

    try:
        wait_for(healthy, START_S / 2, "the replica")
    finally:
        print(checked([*SERVE, "status"], 60, client))
    assert len(api.greedy([70] * 3000, 16)[0]) == 16

    logs = "".join(path.read_text(errors="replace") for path in Path(home, "ray/session_latest/logs").glob("worker-*"))
    assert set(re.findall(r"rank 0 is on (GPU-[\w-]+)", logs)) == {host["uuids"][0]}
    pool = int(re.search(r"KV cache size: ([\d,]+)", logs)[1].replace(",", ""))
    planned = json.loads(rigserve("plan", home / "rig.yaml", *options, "--json").stdout)["kv_pool_tokens"]
    print(f"on {host['uuids'][0]}; KV pool {pool:,} tokens, predicted {planned:,}")
