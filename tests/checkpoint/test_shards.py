"""Test which shards each stage and host needs, and the lists that `checkpoint shards` writes."""

import json
import os
import shlex
import shutil
import subprocess
from itertools import accumulate

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rigserve.placement.models.shards import Shards, shard_faults
from rigserve.placement.plan import Layout, Stage
from tests.checkpoint.by_hand import INDEX, checkpoint, load, shard_of, store

ONE_CARD = "     GPU0\nGPU0  X\n"
PLAN = ("--tp", 1, "--layers", "2,2", "--hosts", "b,a", "--context", 1024)
needs_rsync = pytest.mark.skipif(not shutil.which("rsync"), reason="needs rsync")


def layout(split, mtp):
    return Layout(tp=1, stages=[Stage(gpu="cpu", layers=count) for count in split], context=64, mtp=mtp)


def write_rig(folder, **paths):
    hosts = [{"name": name, "gpu": "cmp-170hx", "topology": ONE_CARD, "model_path": paths.get(name)} for name in "abcd"]
    (folder / "rig.yaml").write_text(yaml.safe_dump({"hosts": hosts}))
    return folder / "rig.yaml"


@settings(max_examples=40)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(0, 2), st.booleans())
def test_a_stage_gets_what_it_needs_and_nothing_else(tmp_path_factory, split, mtp, tied):
    folder, last, bounds = tmp_path_factory.mktemp("index"), len(split) - 1, [0, *accumulate(split)]
    parts = [f"model.layers.{layer}" for layer in range(sum(split) + 1)] + ["model.embed_tokens", "model.norm"]
    parts += [] if tied else ["lm_head"]
    (folder / INDEX).write_text(json.dumps({"weight_map": {f"{part}.weight": f"{part}.safetensors" for part in parts}}))
    (folder / "config.json").write_text(json.dumps({"tie_word_embeddings": tied}))
    shards = Shards(folder, layout(split, mtp))
    for stage in range(len(split)):
        expected = {f"model.layers.{layer}" for layer in range(bounds[stage], bounds[stage + 1])}
        expected |= {"model.embed_tokens"} if stage == 0 else set()
        if stage == last:
            expected |= {"model.norm", "model.embed_tokens" if tied else "lm_head"}
            expected |= {f"model.layers.{sum(split)}", "model.embed_tokens"} if mtp else set()
        assert set(shards.of_stages([stage])) == {f"{part}.safetensors" for part in expected}


@needs_rsync
def test_rsync_takes_the_lists_whatever_the_shards_are_called(own_hybrid, tmp_path):
    (own_hybrid / "rigserve-manifest.json").unlink()
    names = ["#0", ";1 $(touch x)", "-2 *", "3'\"", "4é"]
    store(own_hybrid, load(own_hybrid), lambda n: f"{names[int(n.split('.')[2])] if 'layers' in n else n}.safetensors")
    rig = write_rig(tmp_path, a=str(tmp_path / "it's $HOME/on a"), b="~/on b")
    done = checkpoint("shards", rig, "--model", own_hybrid, *PLAN, "--out", tmp_path / "lists")
    assert done.status == 0, done.err
    # This stands in for ssh. Like sshd, it passes its arguments to a shell in the home folder.
    (tmp_path / "shell").write_text(f'shift; cd {shlex.quote(str(tmp_path))}; exec sh -c "$*"')
    for line in done.out.splitlines()[:4]:
        subprocess.run(line, shell=True, check=True, timeout=60, env=os.environ | {"RSYNC_RSH": f"sh {tmp_path}/shell"})
    first, last = tmp_path / "on b", tmp_path / "it's $HOME/on a"
    outside = ["lm_head.weight", "model.norm.weight", "model.embed_tokens.weight"]
    assert {path.stem for path in first.glob("*.safetensors")} == {*names[:2], outside[2]}
    assert {path.stem for path in last.glob("*.safetensors")} == {*names[2:], *outside}
    for folder, host, stage in ((first, "b", 0), (last, "a", 1)):
        assert (folder / "tokenizer.json").is_file()
        assert shard_faults(str(folder), layout([2, 2], 2), [stage]) == []
        assert "is missing" in shard_faults(str(folder), layout([2, 2], 2), [1 - stage])[0]
        listing = tmp_path / f"lists/{host}.txt"
        assert checkpoint("shards", rig, "--model", folder, *PLAN, "--host", host).out == listing.read_text()
        listing.write_text(listing.read_text(), encoding="utf-16", newline="\r\n")
        assert checkpoint("verify", folder, "--files-from", listing).status == 0
        assert checkpoint("verify", folder).status == 2


def test_hosts_without_a_stage_get_the_small_files_until_a_replica_needs_them(hybrid, tmp_path):
    def hosts(*options):
        rig = write_rig(tmp_path, a="/not/here", b=str(hybrid))
        return json.loads(checkpoint("shards", rig, "--model", "glm-5.3", *PLAN[:4], *options, "--json").out)["hosts"]

    one = hosts()
    assert [share["stages"] for share in one.values()] == [[0], [1], [], []]
    assert one["c"]["files"] == sorted(path.name for path in hybrid.iterdir() if path.suffix != ".safetensors")
    assert one["a"]["bytes"] == sum((hybrid / name).stat().st_size for name in one["a"]["files"])
    assert list(hosts("--replicas", 2).values()) == [one["a"], one["b"]] * 2


def test_mistakes(hybrid, tmp_path):
    rig = write_rig(tmp_path)
    for options, message in (
        (("--model", hybrid, "--host", "z"), "has no host 'z'; it has a, b, c, d"),
        (("--model", "glm-5.3"), "is a preset"),
        (("--model", hybrid, *PLAN, "--replicas", 2), "holds 1 replica"),
    ):
        done = checkpoint("shards", rig, *options)
        assert (done.status, message in done.err) == (2, True), done.err


def test_only_a_stages_own_shards_can_fault_it(own_hybrid):
    os.truncate(shard := shard_of(own_hybrid, "model.layers.4.self_attn.o_proj.weight"), 100_000)
    assert shard_faults(str(own_hybrid), layout([2, 2], 2), [0]) == []
    assert shard_faults(str(own_hybrid), layout([2, 2], 0), [1]) == []
    (fault,) = shard_faults(str(own_hybrid), layout([2, 2], 2), [1])
    assert f"{shard} is truncated" in fault
