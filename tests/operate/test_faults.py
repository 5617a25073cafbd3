"""Inject faults into two hosts that run the units' own commands. The tests share one cluster, and run in order."""

import json
import re
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
import yaml

from rigserve.checkpoint.sample.model import write_sample
from tests import namespaces
from tests.fake_nvml import IN_RAYS_WORKERS
from tests.operate.streams import begin
from tests.servers import ENGINE_CORE, Api, rigserve, wait_for

pytestmark = [
    pytest.mark.engine,
    pytest.mark.long,
    pytest.mark.skipif(bool(reason := namespaces.unavailable()), reason=str(reason)),
]

NOTICE_S, RETURN_S = 60, 420


def boot(host, folder, role):
    """Run the unit's command in a loop, as systemd would. The loop ends no process, so the command must clean up."""
    command = re.search(r"^ExecStart=(.*)", (folder / f"hosts/rigserve-{role}.service").read_text(), re.MULTILINE)[1]
    (host.home / "unit.sh").write_text(f"while true; do {command}; sleep 5; done")
    host.run("setsid sh unit.sh >>unit.log 2>&1 &")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    write_sample(model := folder / "model", layers=2, real_attention=False, seed=0)
    namespaces.make_key(key := folder / "key")
    (folder / "sitecustomize.py").write_text(IN_RAYS_WORKERS)
    (meter := folder / "watts").write_text("100")
    with ExitStack() as stack:
        head, worker = hosts = [
            stack.enter_context(closing(namespaces.NamespaceHost(name, f"10.78.0.{number}", folder, key, model)))
            for number, name in enumerate("ab", 1)
        ]
        entries = [
            {"name": host.name, "address": host.address, "model_path": host.model_path}
            | {"gpu": "cpu", "topology": " GPU0\nGPU0 X", "uuids": [f"GPU-{bus:08x}"]}
            for bus, host in enumerate(hosts)
        ]
        (folder / "rig.yaml").write_text(yaml.safe_dump({"hosts": entries}))
        written = rigserve(
            *("configs", folder / "rig.yaml", "--model", model, "--out", folder, "--served-name", "glm", "--replan"),
            *(
                "--layers",
                "1,1",
                "--hosts",
                "b,a",
                "--mtp",
                0,
                "--power-limit-w",
                1000,
                "--power-meter",
                f"cat {meter}",
            ),
        )
        assert written.returncode == 0, written.stderr
        for host in hosts:
            host.plug_into(head)
            host.run(
                f"mkdir .rigserve .ray; ln -s {sys.prefix} .rigserve/current; ln -s {folder}/hosts .rigserve/incoming; "
                "echo 0123456789abcdef >.ray/auth_token; touch kern.log; setsid sleep 86400 >/dev/null 2>&1 & "
                f"echo export RIGSERVE_KERNEL_LOG=~/kern.log PYTHONPATH={folder}:{Path(__file__).parents[2]} >>.bashrc"
            )
        stack.enter_context(head.network())
        boot(worker, folder, "worker")
        boot(head, folder, "head")
        wait_for(lambda: "has joined" in (worker.home / "unit.log").read_text(), 120, "the worker")
        head.run(f"serve deploy {folder}/glm.yaml")
        rig = SimpleNamespace(head=head, worker=worker, hosts=hosts, meter=meter, api=Api("http://127.0.0.1:8000"))
        await_health(rig, 200, RETURN_S)
        rig.answer = rig.api.greedy("Hello", 8)[0]
        rig.undisturbed, rig.streams = [finish() for finish in begin_streams(rig)], None
        yield rig


def await_health(rig, wanted, seconds):
    def reached():
        with suppress(httpx.HTTPError):
            return rig.api.http.get("/health", timeout=5).status_code == wanted

    began = time.monotonic()
    try:
        wait_for(reached, seconds, f"status {wanted}")
    except AssertionError:
        print(rig.head.run("tail unit.log; serve status; rigserve status; rigserve logs -n 60; true", 300))
        raise
    print(f"{wanted} after {time.monotonic() - began:.0f} s")


def status(rig):
    return json.loads(rig.head.run("rigserve status --json 2>/dev/null"))


def pids(host, pattern):
    lines = host.run("ps -eo pid,stat,args").splitlines()
    return [line.split()[0] for line in lines if re.search(pattern, line) and "Z" not in line.split()[1]]


def replica_host(rig):
    return next(host for host in rig.hosts if pids(host, ENGINE_CORE))


def assert_back(rig, ranks=2, kept=(0, 1)):
    await_health(rig, 200, RETURN_S)
    if rig.streams:
        assert [finish() for finish in rig.streams] == rig.undisturbed
        rig.streams = None
    assert rig.api.greedy("Hello", 8)[0] == rig.answer
    kinds = ("ray::Rank", ENGINE_CORE, "ServeReplica:rigserve:Engine", "ray::Keeper", "/raylet/raylet ", "sleep 86400")
    counts = [sum(len(pids(host, kind)) for host in rig.hosts) for kind in kinds]
    assert counts == [ranks, 1, 1, 1, 2, 2], "\n".join(host.run("ps -eo pid,stat,args") for host in rig.hosts)
    groups = json.loads(rig.head.run("ray list placement-groups --filter state!=REMOVED --format json 2>/dev/null"))
    assert [group["state"] for group in groups] == ["CREATED"] * 2, groups  # These are the cards and their lease.
    assert status(rig)["replicas"][0]["kept_stages"] == list(kept)


def inject(rig, fault, busy):
    """Cause the fault, under two streams if `busy`. `assert_back` checks how they end."""
    rig.streams = begin_streams(rig) if busy else None
    fault()
    await_health(rig, 503, NOTICE_S)
    if busy:
        wait_for(lambda: rig.api.metric("rigserve_queued_requests") == 2, 10, "both streams to wait")


def begin_streams(rig):
    return [begin(rig.api.url, "glm", api, "Hello", 400) for api in ("chat", "messages")]


def signal_rank(host, name):
    return lambda: host.run(f"kill -{name} {pids(host, 'ray::Rank')[0]}")


def test_the_operators_commands_see_both_hosts(rig):
    (replica,) = wait_for(lambda: [r for r in status(rig)["replicas"] if r["state"] == "serving"], 30, "its record")
    assert [stage["host"] for stage in replica["stages"]] == ["b", "a"]
    print(table := rig.worker.run("rigserve status"), rig.head.run("rigserve doctor --quick"))
    assert len(re.findall(r"[ab] +0 +cpu +88 ", table)) == 2
    found = json.loads(rig.worker.run("rigserve doctor --quick --json 2>/dev/null"))["findings"]
    levels = {check: [each["level"] for each in found if each["check"] == check] for check in ("network", "variables")}
    assert levels == {"network": ["ok"] * 2, "variables": ["warn"] * 2}
    sources = {" ".join(line.split()[2:4]) for line in rig.head.run("rigserve logs -n 0").splitlines()}
    assert {"a rank", "b rank", "a serve", "a router"} <= sources
    assert "status.json" in rig.head.run("rigserve logs --bundle bug.tar.gz && tar tf bug.tar.gz")


def test_above_the_power_limit_a_request_waits(rig):
    rig.meter.write_text("1001 W\n")
    wait_for(lambda: rig.api.metric("rigserve_power_watts") == 1001, 20, "the reading")
    with pytest.raises(openai.APITimeoutError):
        rig.api.greedy("Hello", 1, timeout=4)
    rig.meter.write_text("100")
    assert rig.api.greedy("Hello", 8)[0] == rig.answer


@pytest.mark.parametrize(("side", "name", "busy"), [("worker", "KILL", True), ("head", "STOP", False)])
def test_a_dead_or_frozen_stage_is_replaced(rig, side, name, busy):
    inject(rig, signal_rank(getattr(rig, side), name), busy)
    assert_back(rig)


def test_the_third_crash_while_serving_only_pauses_the_restart(rig):
    inject(rig, signal_rank(rig.head, "KILL"), busy=False)
    assert_back(rig)
    now = status(rig)
    causes = " ".join(now["crashes"])
    assert (causes.count("a rank or the engine died"), causes.count("no step within")) == (2, 1)
    assert now["replicas"][0]["start_s"]["pausing"] > 15
    rig.worker.run("rigserve resume")
    assert (status(rig)["crashes"], now["waiting"]) == ([], [])


def test_streams_outlast_a_frozen_first_stage(rig):
    inject(rig, signal_rank(rig.worker, "STOP"), busy=True)
    assert_back(rig)


def test_a_killed_replica_is_replaced(rig):
    host = replica_host(rig)
    inject(rig, lambda: host.run(f"kill -KILL {pids(host, 'ServeReplica:rigserve:Engine')[0]}"), busy=True)
    assert_back(rig)


def test_after_the_loss_of_the_head_what_ran_is_deployed_again(rig):
    """The worker's link stays down until Serve has given up on the first try, as if it booted late."""
    rig.head.run(f"ip link set to-b down; kill -KILL {pids(rig.head, 'gcs_server')[0]}")
    wait_for(lambda: (rig.head.home / "unit.log").read_text().count("Deploying what ran") == 2, 400, "a second try")
    rig.head.run("ip link set to-b up")
    assert_back(rig, kept=())


def test_a_cut_link_is_survived(rig):
    inject(rig, lambda: rig.head.run("ip link set to-b down"), busy=True)
    wait_for(lambda: "b" not in {card["host"] for card in status(rig)["cards"]}, 180, "Ray to lose the worker")
    rig.head.run("ip link set to-b up")
    assert_back(rig, kept=())


def test_a_card_with_a_fatal_xid_is_left_out_of_a_new_plan(rig):
    rig.worker.run("rigserve resume; echo '[9.5] NVRM: Xid (PCI:0000:01:00): 79, fallen off the bus' >>kern.log")
    inject(rig, signal_rank(rig.worker, "KILL"), busy=False)
    assert_back(rig, ranks=1, kept=())
    now = status(rig)
    assert [(stage["host"], stage["layers"]) for stage in now["replicas"][0]["stages"]] == [("a", 2)]
    assert "Xid 79" in now["cards"][1]["barred"]
