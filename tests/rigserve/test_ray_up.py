"""Bring up bare hosts with the real `ray up` and `serve deploy`. The tests share one cluster, and run in order."""

import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests import namespaces
from tests.oracle import Oracle
from tests.servers import ENGINE_CORE, START_S, Api, rigserve, users_env, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.skipif(bool(reason := namespaces.unavailable()), reason=str(reason))]

BIN = Path(sys.executable).parent
ONE_CARD = "     GPU0\nGPU0  X\n"
MOVED = "http://127.0.0.1:8001"
PROMPT = random.Random(0).choices(range(256), k=150)


def entry(host, card):
    return {
        "name": host.name,
        "address": host.address,
        "gpu": card,
        "topology": ONE_CARD,
        "model_path": host.model_path,
    }


@pytest.fixture(scope="module")
def rig(tmp_path_factory, tiny_glm):
    folder = tmp_path_factory.mktemp("rig")
    namespaces.make_key(key := folder / "key")
    with ExitStack() as stack:
        head, worker, spare = hosts = [
            stack.enter_context(closing(namespaces.NamespaceHost(name, f"10.77.0.{number}", folder, key, tiny_glm)))
            for number, name in enumerate("abc", 1)
        ]
        for host in hosts:
            host.plug_into(head)
        (folder / "rig.yaml").write_text(
            yaml.safe_dump({"hosts": [entry(head, "cmp-170hx"), entry(worker, "rtx-pro-6000")]})
        )
        written = rigserve(
            *("configs", folder / "rig.yaml", "--model", tiny_glm, "--out", folder, "--served-name", "glm"),
            *("--tp", 1, "--layers", "4,4", "--hosts", "b,a", "--mtp", 2, "--kv-cache", "bf16", "--context", 1024),
            *("--ssh-user", "root", "--ssh-key", key, "--python", "{}.{}".format(*sys.version_info)),
        )
        assert written.returncode == 0, written.stderr

        # The launcher shares the head's network, as a tunnel would let it, but none of its files.
        stack.enter_context(head.network())
        (home := folder / "launcher").mkdir()
        env = users_env(HOME=str(home), RAY_TMPDIR=str(home), RAY_AUTH_MODE="token", RAY_USAGE_STATS_ENABLED="0")

        def launch(program, *args):
            return namespaces.checked([BIN / program, *map(str, args)], 300, env)

        print(launch("ray", "up", "-y", "--no-config-cache", folder / "cluster.yaml"))
        wait_for(lambda: "/2.0 GPU" in head.run("ray status"), 240, "the worker")
        yield SimpleNamespace(
            folder=folder, head=head, worker=worker, spare=spare, launch=launch, api=Api("http://127.0.0.1:8000")
        )


def deploy(rig, name, engine_host=None, **changes):
    config = yaml.safe_load((rig.folder / "glm.yaml").read_text())
    application = config["applications"][0]
    application["args"] |= changes | {"served_name": name}
    if engine_host:
        options = {"num_cpus": 0, "label_selector": {"rigserve/host": engine_host.name}}
        application["deployments"] = [{"name": "Engine", "ray_actor_options": options}]
    (path := rig.folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    rig.launch("serve", "deploy", path)

    def serving():
        with suppress(httpx.HTTPError):
            return name in rig.api.http.get("/v1/models", timeout=10).text

    try:
        wait_for(serving, START_S / 2, name)
    finally:
        print(rig.launch("serve", "status"))


def processes(host):
    return host.run("ps -eo args")


def test_the_cluster_asks_for_its_token(rig):
    assert httpx.get("http://127.0.0.1:8265/api/serve/applications/", trust_env=False).status_code == 401


@pytest.mark.parametrize("side", [pytest.param("head", marks=pytest.mark.long), "worker"])
def test_a_pipeline_spans_both_hosts_wherever_its_replica_is(rig, tiny_glm, side):
    """When both cases run, the second config also replaces a replica that holds every card."""
    host = getattr(rig, side)
    deploy(rig, f"glm-on-{side}", host)
    assert rig.api.greedy(PROMPT, 24)[0] == Oracle(tiny_glm).greedy(PROMPT, 24)
    assert rig.api.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    assert re.search(ENGINE_CORE, processes(host))
    for each, stage in ((rig.worker, "0"), (rig.head, "1")):
        assert processes(each).count("ray::Rank") == 1
        assert set(re.findall(r"Worker_PP(\d)", each.run("cat $TMPDIR/ray/session_latest/logs/worker-*"))) == {stage}


def test_a_new_router_setting_or_range_of_replicas_restarts_nothing_and_ends_no_stream(rig):
    def pids():
        lines = [line for host in (rig.head, rig.worker) for line in host.run("ps -eo pid,args").splitlines()]
        return {line.split()[0] for line in lines if re.search("ray::Rank|ray::ServeReplica", line)}

    before, config = pids(), yaml.safe_load((rig.folder / "glm-on-worker.yaml").read_text())
    args = config["applications"][0]["args"]
    args["router"] |= {"allow_origin": ["https://chat.example.com"], "port": 8001}
    args["replicas"]["max"], args["aliases"] = 2, ["other"]
    (path := rig.folder / "changed.yaml").write_text(yaml.safe_dump(config))
    request = {"prompt": ["Hi"] * 64, "max_tokens": 1000, "extra_body": {"ignore_eos": True}}  # It outlasts the test.
    stream, moved = rig.api.client.completions.create(model=args["served_name"], **request, stream=True), Api(MOVED)
    next(stream)
    rig.launch("serve", "deploy", path)

    def has_moved():
        with suppress(httpx.HTTPError):
            return moved.http.get("/health").is_success

    wait_for(has_moved, 120, "the new port")
    reply = moved.http.get("/v1/models/other", headers={"origin": "https://chat.example.com"})
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "https://chat.example.com")
    wait_for(lambda: "status: RUNNING" in rig.launch("serve", "status"), 60, "Serve to finish")
    made = moved.metric("vllm:generation_tokens_total")
    wait_for(lambda: moved.metric("vllm:generation_tokens_total") > made, 30, "more of the stream")
    assert (pids(), len(before), moved.metric("rigserve_running_sequences")) == (before, 4, 64)
    stream.close()


class Clients:
    """This streams answers from a changing number of threads, and keeps every answer."""

    def __init__(self, api, pool):
        self.api, self.wanted, self.answers = api, 0, []
        self.threads = [pool.submit(self._ask, number) for number in range(4)]

    def _ask(self, number):
        request = {"model": "fleet", "prompt": "Once upon a time", "max_tokens": 80, "temperature": 0, "stream": True}
        while self.wanted >= 0:
            if number < self.wanted:
                chunks = self.api.client.completions.create(**request, extra_body={"ignore_eos": True})
                self.answers.append("".join(chunk.choices[0].text for chunk in chunks))
            else:
                time.sleep(0.2)


@pytest.mark.long
def test_replicas_follow_the_load_onto_a_new_host_and_back(rig):
    layout = {"tp": 1, "stages": [{"gpu": "cmp-170hx", "layers": 8}], "context": 1024, "max_seqs": 2}
    replicas = {"min": 1, "max": 4, "upscale_delay_s": 3, "downscale_delay_s": 5}
    paths = {host.name: host.model_path for host in (rig.head, rig.worker, rig.spare)}
    deploy(rig, "fleet", layout=layout, replicas=replicas, model_paths=paths)

    def states():
        return yaml.safe_load(rig.launch("serve", "status"))["applications"]["rigserve"]["deployments"]["Engine"][
            "replica_states"
        ]

    def busy_replicas():
        page = rig.api.http.get("/metrics").text
        return len(re.findall(r"^vllm:generation_tokens_total{.*} [1-9]", page, re.MULTILINE))

    with ThreadPoolExecutor(4) as pool:
        clients = Clients(rig.api, pool)
        try:
            clients.wanted = 4
            wait_for(lambda: len(clients.answers) >= 12, 180, "a lasting queue")
            assert states() == {"RUNNING": 1}, "no second replica fits yet"

            (rig.spare.home / "rig.yaml").write_text(yaml.safe_dump({"hosts": [entry(rig.spare, "cmp-170hx")]}))
            rig.spare.run(
                f"cp -r {rig.head.home}/.ray . && rigserve node start --rig rig.yaml --address {rig.head.address}:6379"
            )
            wait_for(lambda: busy_replicas() == 2, START_S, "two replicas at work")

            clients.wanted = 1
            wait_for(lambda: states() == {"RUNNING": 1}, 180, "one replica again")
            answered = len(clients.answers)
            wait_for(lambda: len(clients.answers) > answered, 60, "one more answer")
        finally:
            clients.wanted = -1
    assert [thread.exception() for thread in clients.threads] == [None] * 4
    assert len(set(clients.answers)) == 1
    assert len(clients.answers[0]) == 80
    # Ray counts a keeper's card as reserved and not as used, because the ranks run in the lease.
    one_card = "/3.0 GPU (0.0 used of 1.0 reserved"
    wait_for(lambda: one_card in rig.head.run("ray status"), 30, "the second replica's card")


def test_a_new_release_goes_beside_the_old_one_and_going_back_installs_nothing(rig):
    def install(change):
        rig.worker.run(f"cd .rigserve/incoming && {change} && sh install.sh *.whl {'{}.{}'.format(*sys.version_info)}")
        return [(rig.worker.home / ".rigserve" / link).resolve() for link in ("current", "previous")]

    first = (rig.worker.home / ".rigserve/current").resolve()
    installed = (first / ".complete").stat().st_mtime_ns
    second, previous = install("echo '# newer' >>constraints.txt")
    assert previous == first != second
    assert install("sed -i '$d' constraints.txt") == [first, second]
    assert (first / ".complete").stat().st_mtime_ns == installed
    assert (rig.worker.home / ".bashrc").read_text().count(".rigserve/current/bin") == 1
