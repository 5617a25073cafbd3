"""Serve one pipeline on two hosts, each of which holds only its own shards of a converted sample."""

import random
import shutil
import sys
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests import namespaces
from tests.checkpoint.by_hand import checkpoint, unpacked
from tests.oracle import Oracle
from tests.servers import START_S, Api, rigserve, wait_for

pytestmark = [
    pytest.mark.engine,
    pytest.mark.long,
    pytest.mark.skipif(bool(reason := namespaces.unavailable()), reason=str(reason)),
]

PROMPT = list(range(40, 80))
PLAN = ("--tp", 1, "--layers", "2,2", "--hosts", "b,a", "--mtp", 2, "--kv-cache", "bf16", "--context", 1024)
TEAR_A_WRITE = """
import os

def pwritev(file, pages, offset, whole=os.pwritev):
    if os.path.exists(order := os.path.expanduser("~/tear-a-write")):
        os.remove(order)
        whole(file, [pages[0][: len(pages[0]) // 2]], offset)
        os.kill(os.getpid(), 9)
    return whole(file, pages, offset)

os.pwritev = pwritev
"""
"""Once this file exists on a host, a rank there writes half of its next page to disk, and is killed."""


@pytest.fixture
def rig(hybrid, tmp_path):
    namespaces.make_key(key := tmp_path / "key")
    shares = {name: tmp_path / f"share-{name}" for name in "ab"}
    with ExitStack() as stack:
        hosts, entries = [], []
        for number, (name, share) in enumerate(shares.items(), 1):
            share.mkdir()
            host = stack.enter_context(
                closing(namespaces.NamespaceHost(name, f"10.77.0.{number}", tmp_path, key, share))
            )
            hosts.append(host)
            host.plug_into(hosts[0])
            card = {"gpu": "cmp-170hx", "topology": "     GPU0\nGPU0  X\n", "read_mb_s": 5 * number}
            entries.append({"name": name, "address": host.address, "model_path": host.model_path} | card)
        (rig_file := tmp_path / "rig.yaml").write_text(yaml.safe_dump({"hosts": entries}))
        assert checkpoint("shards", rig_file, "--model", hybrid, *PLAN, "--out", tmp_path).status == 0
        for name, share in shares.items():
            namespaces.checked(["rsync", "-a", f"--files-from={tmp_path}/{name}.txt", f"{hybrid}/", share], 60)
        options = ("--out", tmp_path, "--served-name", "glm", "--python", "{}.{}".format(*sys.version_info))
        options += ("--disk-cache", "100MB")
        written = rigserve("configs", rig_file, "--model", hybrid, *PLAN, *options)
        assert written.returncode == 0, written.stderr

        head, worker = hosts
        (tmp_path / "sitecustomize.py").write_text(TEAR_A_WRITE)
        worker.run(f"echo export PYTHONPATH={tmp_path} >>.bashrc")
        head.run(f"rigserve node start --rig {rig_file} --head", 300)
        shutil.copytree(head.home / ".ray", worker.home / ".ray")
        worker.run(f"rigserve node start --rig {rig_file} --address {head.address}:6379", 300)
        stack.enter_context(head.network())
        yield SimpleNamespace(head=head, worker=worker, shares=shares, config=tmp_path / "glm.yaml")


def once_healthy():
    api = Api("http://127.0.0.1:8000")

    def healthy():
        with suppress(httpx.HTTPError):
            return api.http.get("/health", timeout=10).is_success

    wait_for(healthy, START_S, "the pipeline")
    return api


def test_a_prefix_comes_back_from_both_disks_after_a_rank_is_killed_in_a_write(rig, hybrid, tmp_path):
    kept, torn = (random.Random(seed).choices(range(256), k=600) for seed in range(2))
    rig.head.run(f"serve deploy {rig.config}")
    api, oracle = once_healthy(), Oracle(unpacked(hybrid, tmp_path / "plain"))
    assert api.greedy(kept, 24)[0] == oracle.greedy(kept, 24)
    for host in (rig.head, rig.worker):
        assert host.run("stat -c %a .rigserve/kv-cache .rigserve/kv-cache/*").split() == ["700", "600", "600"]

    rig.worker.run("touch tear-a-write")
    assert api.greedy(torn, 24)[0] == oracle.greedy(torn, 24)  # It waits for the restart.
    api.greedy(kept, 1, extra_body={"cache_salt": "another key"})
    assert (api.metric("rigserve_retries_total"), api.metric("vllm:external_prefix_cache_hits_total")) == (1, 0)
    assert api.greedy(kept, 24)[0] == oracle.greedy(kept, 24)
    assert api.metric("vllm:external_prefix_cache_hits_total") >= 512


def test_a_missing_shard_is_named_with_its_host_and_then_the_pipeline_serves(rig, hybrid, tmp_path):
    last, first = ({path.name for path in share.glob("*.safetensors")} for share in rig.shares.values())
    print(f"host b holds {sorted(first)}, and host a holds {sorted(last)}")
    assert first - last
    assert last - first

    (rig.shares["b"] / (shard := min(first - last))).unlink()
    rig.head.run(f"serve deploy {rig.config}")
    named = f"Host b cannot load its stages: {rig.worker.model_path}/{shard} is missing"
    wait_for(lambda: named in " ".join(rig.head.run("serve status").replace("\\", " ").split()), START_S, named)
    assert "ray::Rank" not in rig.head.run("ps -eo args") + rig.worker.run("ps -eo args")

    rig.head.run("serve shutdown --yes")
    shutil.copy(hybrid / shard, rig.shares["b"])
    rig.head.run(f"serve deploy {rig.config}")
    api = once_healthy()
    assert api.greedy(PROMPT, 24)[0] == Oracle(unpacked(hybrid, tmp_path / "plain")).greedy(PROMPT, 24)
    assert api.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
