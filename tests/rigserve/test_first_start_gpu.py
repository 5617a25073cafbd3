"""An owner's first start on a real card: `configs`, `node start` and `serve deploy`, with empty caches and no nvcc.

`node start` takes Ray's usual ports, so run this alone. Run it with `-s` to see the figures.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import torch
import yaml

from rigserve.cluster.host.node import RECORD_VARIABLE
from tests.namespaces import checked
from tests.servers import RIGSERVE, START_S, Api, as_ampere_env, users_env, wait_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.engine,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card"),
]

SERVE = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
PLAN = ("--tp", 1, "--layers", "2,2", "--pipespec", "--kv-cache", "int8", "--context", 131072)
CACHES = (".triton", ".nv", ".cache/flashinfer", ".cache/vllm/torch_compile_cache", "inductor")
_SET_BY_HAND = ("VLLM_", "FLASHINFER_", "TRITON_", "NCCL_", "RIGSERVE_", "XDG_CACHE_HOME", "CUDA_PATH")


class Owner:
    """A user with an empty home folder, whose one card stands in for two."""

    def __init__(self, home, as_ampere):
        self.home, self.api = home, Api("http://127.0.0.1:8000")
        self.env = {name: value for name, value in users_env().items() if not name.startswith(_SET_BY_HAND)}
        self.env |= {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
            "SPT_NOENV": "1",
            # vLLM would otherwise look in /usr/local/cuda.
            "CUDA_HOME": str(home / "no-toolkit"),
            "PATH": os.pathsep.join(each for each in os.get_exec_path() if not shutil.which("nvcc", path=each)),
        }
        if as_ampere:
            self.env |= as_ampere_env(home)

    def rigserve(self, *args):
        done = subprocess.run([*RIGSERVE, *map(str, args)], capture_output=True, text=True, timeout=300, env=self.env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def serve(self, *args):
        return checked([*SERVE, *args], 120, self.env | {"RAY_AUTH_MODE": "token"})

    def set_up(self):
        source, rig = self.home / "source", self.home / "rig.yaml"
        self.rigserve("checkpoint", "sample", source, "--format", "nvfp4", "--real-attention", "--layers", 4)
        config = json.loads((source / "config.json").read_text())
        (source / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131072}))
        self.rigserve("checkpoint", "convert", source, self.home / "glm")
        (host,) = yaml.safe_load(self.rigserve("probe"))["hosts"]
        (self.uuid,) = host.pop("uuids")
        host |= {"address": "127.0.0.1", "memory_utilization": 0.1, "topology": " GPU0 GPU1\nGPU0 X PIX\nGPU1 PIX X"}
        rig.write_text(yaml.safe_dump({"hosts": [host]}))
        self.plan = json.loads(self.rigserve("plan", rig, "--model", self.home / "glm", *PLAN, "--launch", "--json"))
        self.rigserve(
            "configs", rig, "--model", self.home / "glm", *PLAN, "--out", self.home, "--", "--jit-monitor-verbose"
        )
        checked([*RIGSERVE, "node", "start", "--head", "--rig", rig, "--share-gpu"], 120, self.env)

    def deploy(self):
        """Returns the replica's status once it serves."""

        def healthy():
            assert not (failure := re.search(r".*StartError.*", self.logs("serve/controller*"))), failure[0]
            with suppress(httpx.HTTPError):
                return self.api.http.get("/health", timeout=5).is_success

        self.serve("deploy", self.home / "glm.yaml")
        try:
            wait_for(healthy, START_S, "the replica")
        finally:
            print(self.rigserve("status"))
        (replica,) = json.loads(self.rigserve("status", "--json"))["replicas"]
        return replica

    def logs(self, pattern="worker-*"):
        paths = Path(self.home, "ray/session_latest/logs").glob(pattern)
        return "".join(path.read_text(errors="replace") for path in paths)

    def compiled(self):
        return {path for cache in CACHES for path in (self.home / cache).rglob("*") if path.is_file()}

    def leave(self):
        """The cluster's processes outlive the command that started them."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                env = process.environ()
                if RECORD_VARIABLE in env and env.get("RAY_TMPDIR") == str(self.home):
                    process.kill()


@pytest.fixture(scope="module", params=["as_ampere", "native"])
def owner(request, tmp_path_factory):
    if request.param == "as_ampere" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only a Hopper card can pass for an sm_80 one")
    owner = Owner(tmp_path_factory.mktemp("h"), request.param == "as_ampere")
    try:
        owner.set_up()
        owner.sm = 80 if request.param == "as_ampere" else int("{}{}".format(*torch.cuda.get_device_capability()))
        owner.first = owner.deploy()
        owner.compiled_when_ready = owner.compiled()
        yield owner
    finally:
        owner.leave()


def test_the_first_start_checks_and_tunes_and_then_streams_on_the_planned_kernels(owner):
    assert {"checking the cards", "tuning kernels"} <= owner.first["start_s"].keys()
    assert {"--moe-backend=marlin", "--linear-backend=marlin"} <= set(owner.plan["launch"]["vllm_args"])
    for kernels in (stage["kernels"] for stage in owner.first["stages"]):
        assert (kernels["attention"], kernels["tuned"]) == ("portable", True)
        assert "tuned" in kernels["experts"] + kernels["projections"]
        named = {*kernels["experts"].split(", "), *kernels["projections"].split(", ")}
        assert named <= {"Marlin", "tuned NVFP4 and Marlin", "tuned INT8 and Marlin", "unquantised"}
    assert set(re.findall(r"rank \d is on (GPU-[\w-]+)", owner.logs())) == {owner.uuid}
    targets = {
        re.search(r"\.target sm_(\d+)", path.read_text())[1] for path in owner.compiled() if path.suffix == ".ptx"
    }
    assert targets == {str(owner.sm)}

    api, messages = owner.api, [{"role": "user", "content": "Hello"}]
    chunks = api.client.chat.completions.create(model=api.model, messages=messages, max_tokens=64, stream=True, seed=1)
    assert len([chunk for chunk in chunks if chunk.choices[0].delta.model_dump(exclude_none=True)]) > 8
    wait_for(lambda: api.metric("rigserve_pipespec_chunks_total") > 0, 10, "PipeSpec to be counted")


def test_nothing_compiles_after_ready(owner):
    api, chance = owner.api, random.Random(0)
    model = api.model
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    samplings = [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 1, "top_p": 0.95},
        {"temperature": 0.6, "seed": 1, "extra_body": {"top_k": 40}},
        {"temperature": 0.8, "presence_penalty": 1, "logit_bias": {"70": 2}},
        {"temperature": 0, "logprobs": 2},
        {"temperature": 1, "extra_body": {"structured_outputs": {"json": schema}}},
    ]

    def ask(length, sampling):
        prompt = random.Random(length).choices(range(64, 90), k=length)
        reply = api.client.completions.create(model=model, prompt=prompt, max_tokens=length % 13 + 20, **sampling)
        assert reply.usage.prompt_tokens == length

    # Lengths just past a chunk of 2,048 end in a step of few tokens, which has more keys than the top-k.
    lengths = [*range(1, 35), 63, 64, 65, 100, 129, 300, 777, *range(2047, 2054), 4097, 4114, 10_000, 33_333, 100_000]
    for number, length in enumerate(lengths):
        ask(length, samplings[number % len(samplings)])
    for streams in range(1, 9):
        for each in ([samplings[0]] * streams, [samplings[2]] * streams, chance.choices(samplings, k=streams)):
            with ThreadPoolExecutor(streams) as pool:
                list(pool.map(ask, [int(2 ** chance.uniform(0, 13.5)) for _ in each], each))

    logs = owner.logs()
    assert logs.count("Kernel JIT monitor activated") >= 2
    late = re.findall(r"during inference: (.*)", logs)
    print(
        f"\n{len(owner.compiled_when_ready)} files were compiled before ready; {len(late)} kernels after it",
        *late,
        sep="\n",
    )
    assert not late
    assert owner.compiled() == owner.compiled_when_ready


def test_the_second_start_neither_checks_nor_tunes(owner):
    owner.serve("shutdown", "--yes")
    second = owner.deploy()
    assert not {"checking the cards", "tuning kernels"} & second["start_s"].keys()
    assert [stage["kernels"] for stage in second["stages"]] == [stage["kernels"] for stage in owner.first["stages"]]
    assert len(owner.api.greedy([70] * 3000, 16)[0]) == 16
