"""Fetch from a stand-in for the hub, through the hub's real client."""

import os
import random
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.console import Console

from rigserve.checkpoint.fetch import all_shards, fetch
from rigserve.checkpoint.hub import Source
from rigserve.checkpoint.progress import Limits
from rigserve.checkpoint.verify import verify
from rigserve.cluster.runtime.weights import require_alike
from rigserve.common.errors import HostError, UserError
from rigserve.placement.models.identity import Identity
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.models.shards import CONFIG, MANIFEST
from tests.fake_hub import REPOSITORY, FakeHub, commit_of
from tests.servers import RIGSERVE, rigserve, users_env

QUIET = Console(quiet=True)


@pytest.fixture
def hub(source, monkeypatch):
    with FakeHub(source) as server:
        yield server.use(monkeypatch)


def get(target, shards=slice(None), name=REPOSITORY, **limits):
    return fetch(Source.parse(name), target, lambda folder: all_shards(folder)[shards], Limits(1, **limits), QUIET)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != MANIFEST}


def test_a_host_gets_only_its_shards_with_the_bytes_of_a_whole_conversion_and_more_later(hub, hybrid, tmp_path):
    whole, shards = contents(hybrid), all_shards(hybrid)
    get(tmp_path, slice(1, 3))
    assert contents(tmp_path) == {
        name: data for name, data in whole.items() if name in shards[1:3] or name not in shards
    }
    assert not verify(tmp_path, None, None, Limits(), QUIET).faults

    asked, hub.revisions = hub.requests, [*hub.revisions, hybrid]  # The repository has moved on.
    get(tmp_path, slice(1, 2))
    assert hub.requests == asked
    (tmp_path / shards[1]).write_bytes(b"cut")
    assert get(tmp_path).source == f"{REPOSITORY}@{commit_of(hub.revisions[0])}"
    assert contents(tmp_path) == whole


def test_another_format_is_kept_as_it_is_and_never_mixed_with_other_files(hub, source, hybrid, own_hybrid, tmp_path):
    hub.revisions.append(hybrid)
    get(target := tmp_path / "new")
    assert contents(target) == contents(hybrid)
    for folder, name in [
        (target, f"{REPOSITORY}@{commit_of(source)}"),
        (target, "maker/other"),
        (own_hybrid, REPOSITORY),
    ]:
        with pytest.raises(UserError, match="name another folder"):
            get(folder, name=name)
        assert contents(folder) == contents(hybrid)


def test_a_cut_link_a_corrupt_shard_and_a_busy_hub_are_outlasted(hub, hybrid, tmp_path):
    hub.faults = ["cut", 429, 503, "no ranges", "corrupt"]
    get(tmp_path, slice(2))
    assert contents(tmp_path).items() <= contents(hybrid).items()
    assert [start > 0 for _, start in hub.downloads] == [False, True, True, True, False, False]


@pytest.mark.parametrize(
    ("faults", "message"),
    [(["corrupt"] * 2, "wrong hash"), ([429] * 9, "HF_TOKEN, or try again later"), ([401], "set HF_TOKEN")],
)
def test_a_lasting_fault_says_what_to_do_and_leaves_no_model(hub, tmp_path, faults, message):
    hub.faults = list(faults)
    with pytest.raises(UserError, match=message):
        get(tmp_path, slice(1))
    assert not [*tmp_path.glob("*.safetensors"), *tmp_path.glob(CONFIG)]


def test_a_token_the_read_cap_and_free_space_are_honoured(hub, source, tmp_path, monkeypatch):
    hub.token = "hf_secret"
    with pytest.raises(UserError, match="refuses"):
        get(tmp_path)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=9))
        with pytest.raises(UserError, match="name a folder on another disk"):
            get(tmp_path)
    assert not hub.downloads
    size, began_s = (source / all_shards(source)[0]).stat().st_size, time.monotonic()
    get(tmp_path, slice(1), read_mb_s=size / 0.4e6)
    assert time.monotonic() - began_s > 0.3


def test_hosts_must_hold_the_planned_checkpoint_and_one_revision(source, hybrid, own_hybrid):
    def check(planned, **folders):
        require_alike({name: Identity.of_folder(path) for name, path in folders.items()}, folders, planned)

    first, second, *_ = all_shards(hybrid)
    (own_hybrid / first).unlink()
    check(planned := Identity.of_folder(hybrid), a=hybrid, b=own_hybrid)
    for other, message in [
        (Identity.of_config(PRESETS["glm-5.3"]), "layers as 4, and not 78"),
        (Identity.of_folder(source), "index"),
    ]:
        with pytest.raises(HostError, match=f"Host a does not hold the planned model.*{message}"):
            check(other, a=hybrid)
    (own_hybrid / second).write_bytes((hybrid / second).read_bytes()[:-8] + b"retuned!")
    with pytest.raises(HostError, match="differ in 1 shard") as raised:
        check(planned, a=hybrid, b=own_hybrid)
    assert list(raised.value.reasons) == ["b"]
    with pytest.raises(UserError, match="host b holds another checkpoint"):
        check(None, a=hybrid, b=own_hybrid)
    assert "made from a/b@1" in Identity(source="a/b@1").difference(Identity(source="a/b@2"))
    for source, name, refused in [
        ("nvidia/GLM-5.2-NVFP4@1", "glm-5.3", True),
        ("owner/GLM-5.3-own-build@1", "glm-5.3", False),
        ("owner/renamed@1", "glm-5.3", False),
        ("owner/old@1", "owner/new", True),
    ]:
        assert bool(Identity(source=source).difference(Identity(name=name))) == refused
    assert "EXL3" in Identity.of_config(PRESETS["glm-5.2-exl3"]).difference(Identity.of_config(PRESETS["glm-5.3"]))


def used_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(parent, name).stat().st_size
    return total


@pytest.mark.long
def test_killed_at_seeded_points_it_resumes_and_its_peak_disk_is_a_few_shards_above_the_result(tmp_path):
    from rigserve.checkpoint.sample.model import write_sample
    from tests.checkpoint.by_hand import convert_quietly

    source, hybrid, target = (tmp_path / name for name in ("source", "hybrid", "it's fetched"))
    write_sample(source, layers=24, real_attention=False, seed=0, nvfp4=True, shards=40)
    convert_quietly(source, hybrid)
    result, largest = used_bytes(hybrid), max(path.stat().st_size for path in source.glob("*.safetensors"))
    points, peak, done = sorted(random.Random(0).uniform(0, 0.95) for _ in range(6)), [0], threading.Event()

    def measure():
        while not done.wait(0.005):
            peak.append(used_bytes(target))

    with FakeHub(source) as hub:
        threading.Thread(target=measure, daemon=True).start()
        for share in points:
            command = [*RIGSERVE, "checkpoint", "fetch", REPOSITORY, target, "--read-mb-s", str(result / 8e6)]
            with subprocess.Popen(command, env=users_env(**hub.env)) as fetching:
                while fetching.poll() is None and peak[-1] < share * result:
                    time.sleep(0.005)
                time.sleep(share / 10)
                fetching.kill()
            assert (fetching.returncode, (target / CONFIG).exists()) == (-9, False)
        last = rigserve("checkpoint", "fetch", REPOSITORY, target, **hub.env)
        done.set()
    assert (last.returncode, " left" in last.stderr) == (0, True), last.stderr
    assert contents(target) == contents(hybrid)
    assert len(hub.downloads) <= len(all_shards(source)) + 2 * len(points)
    print(f"Peak disk: {max(peak):,} bytes; result {result:,}, source {used_bytes(source):,}, shard {largest:,}")
    assert max(peak) <= result + 3 * largest


@pytest.mark.long
def test_the_command_fetches_one_hosts_part_of_a_plan(hub, hybrid, tmp_path):
    (rig := tmp_path / "rig.yaml").write_text(
        "hosts: [{name: a, gpu: cmp-170hx, count: 1}, {name: b, gpu: cmp-170hx, count: 1}]"
    )
    plan = ("--layers", "2,2", "--hosts", "a,b", "--host", "b")
    done = rigserve("checkpoint", "fetch", REPOSITORY, tmp_path / "b", "--rig", rig, *plan)
    listed = rigserve("checkpoint", "shards", rig, "--model", hybrid, *plan).stdout.split()
    assert (done.returncode, sorted(path.name for path in (tmp_path / "b").iterdir())) == (0, sorted(listed)), (
        done.stderr
    )
