"""Take two bare hosts through `rigserve init`, `ray up` and `serve deploy` to an answer. The tests run in order."""

import json
import re
import shlex
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from rigserve.placement.models.shards import MANIFEST
from tests import namespaces
from tests.fake_hub import REPOSITORY, FakeHub
from tests.servers import START_S, Api, users_env
from tests.setup.fake_smi import CMP, write_smi

pytestmark = [
    pytest.mark.engine,
    pytest.mark.long,
    pytest.mark.skipif(bool(reason := namespaces.unavailable()), reason=str(reason)),
]

BIN = Path(sys.executable).parent
WEIGHTS = 'it\'s "the" model $HOME'
PLAN = ("--layers", "2,2", "--hosts", "host-b,host-a", "--kv-cache", "bf16", "--context", 1024, "--served-name", "glm")
HOSTS = ("root@10.79.0.1", "root@10.79.0.2")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    from rigserve.checkpoint.sample.model import write_sample
    from tests.checkpoint.by_hand import convert_quietly

    folder = tmp_path_factory.mktemp("bare")
    write_sample(folder / "source", layers=4, real_attention=False, seed=0, nvfp4=True, shards=8)
    convert_quietly(folder / "source", folder / "hybrid")
    for name in ("nothing", "laptop/.ssh"):
        (folder / name).mkdir(parents=True)
    namespaces.make_key(key := folder / "laptop/.ssh/rigserve")
    with ExitStack() as stack:
        head, worker, _ = hosts = [
            stack.enter_context(
                closing(namespaces.NamespaceHost(name, f"10.79.0.{n}", folder, key, folder / "nothing"))
            )
            for n, name in enumerate("abc", 1)
        ]
        for host in hosts:
            host.plug_into(head)
            host.run("echo 'unset HF_HUB_OFFLINE; PATH=~/bin:$PATH' >>.bashrc")
        for host in (head, worker):
            write_smi(host.home / "bin", CMP, prefix=host.name)
        # The laptop shares the head's network, as the tunnel would let it, but none of its files.
        stack.enter_context(head.network())
        hub = stack.enter_context(FakeHub(folder / "source", host=head.address))
        env = users_env(
            HOME=str(home := folder / "laptop"), RAY_TMPDIR=str(home), RAY_USAGE_STATS_ENABLED="0", **hub.env
        )
        env |= {"PATH": f"{BIN}:{env['PATH']}", "RAY_AUTH_MODE": "token"}

        def run(*command, timeout=300):
            return subprocess.run(
                list(map(str, command)), cwd=home, env=env, capture_output=True, text=True, timeout=timeout
            )

        def launch(command):
            return namespaces.checked(["sh", "-c", f"cd {shlex.quote(str(home))}; {command}"], 120, env)

        yield SimpleNamespace(folder=folder, deploy=home / "deploy", hosts=hosts, hub=hub, run=run, launch=launch)


def test_each_fault_of_a_host_gives_one_clear_message_within_half_a_minute(rig):
    def refusal(*args):
        began_s, done = time.monotonic(), rig.run("rigserve", "init", *args, "--model", REPOSITORY, timeout=30)
        print(f"{time.monotonic() - began_s:.1f} s: {done.stderr}")
        assert (done.returncode, rig.deploy.exists(), "Traceback" in done.stderr) == (2, False, False)
        return re.findall(r"^- (.*)", done.stderr, re.MULTILINE)

    rig.hosts[0].run("ip neighbour add 10.79.0.8 lladdr 02:00:00:00:00:08 dev eth-a")  # Nothing answers there.
    silent, no_driver = refusal(HOSTS[0], "root@10.79.0.8", "root@10.79.0.3")
    assert re.fullmatch(r"10.79.0.8: SSH cannot reach .*timed out.*runs sshd\.", silent)
    assert no_driver.startswith("10.79.0.3: It has no NVIDIA driver")
    namespaces.make_key(other := rig.folder / "another key")
    (wrong_key,) = refusal(HOSTS[0], "--ssh-key", other)
    assert f"ssh-copy-id -i '{other}' {HOSTS[0]}" in wrong_key
    rig.hosts[1].run("mkdir /var/tmp/full; mount -t tmpfs -o size=64k none /var/tmp/full")
    (full,) = refusal(HOSTS[1], "--model-path", f"/var/tmp/full/{WEIGHTS}")
    assert re.search(rf"The disk of /var/tmp/full/{re.escape(WEIGHTS)} has 0.1 MiB free, and needs", full)


def files_under(host):
    return sorted(path for path in host.home.rglob("*"))


def test_three_commands_lead_to_an_answer_and_each_host_has_only_its_shards(rig):
    before = list(map(files_under, rig.hosts))
    python = "{}.{}".format(*sys.version_info)
    # ssh expands ~ from the password file, which does not know the laptop's home folder.
    access = ("--python", python, "--ssh-key", rig.deploy.parent / ".ssh/rigserve")
    done = rig.run("rigserve", "init", *HOSTS, "--model", REPOSITORY, *PLAN, *access, "--model-path", f"~/{WEIGHTS}")
    print(done.stdout, done.stderr)
    assert (done.returncode, list(map(files_under, rig.hosts)), rig.hub.downloads) == (0, before, [])
    commands = [line.strip() for line in done.stdout.splitlines()[-3:]]
    assert commands == ["ray up deploy/cluster.yaml", "serve deploy deploy/glm.yaml", "rigserve status --watch deploy"]

    rig.hub.faults += ["cut", 429, "corrupt"]
    print(rig.launch(f"{commands[0]} --yes"), rig.launch(commands[1]))
    watched = rig.run(*commands[2].split(), timeout=START_S)
    print(watched.stdout, watched.stderr)
    assert watched.stdout.endswith(
        "Serving at http://10.79.0.1:8000/v1. Its status is at http://10.79.0.1:8000/status\n"
    )
    assert re.search(r"host-b: (Downloading|fetching weights)", watched.stdout)
    api = Api("http://10.79.0.1:8000", (rig.deploy / "api.key").read_text().strip())
    assert len(api.greedy("Hello", 8)[0]) == 8
    assert Api(api.url).http.get("/v1/models").status_code == 401

    hybrid, plan = rig.folder / "hybrid", PLAN[:-2]
    lists = json.loads(
        rig.run("rigserve", "checkpoint", "shards", "deploy/rig.yaml", "--model", hybrid, *plan, "--json").stdout
    )
    for host in rig.hosts[:2]:
        held = {path.name: path.read_bytes() for path in (host.home / WEIGHTS).iterdir() if path.name != MANIFEST}
        wanted = set(lists["hosts"][f"host-{host.name}"]["files"]) - {MANIFEST}
        assert held == {name: (hybrid / name).read_bytes() for name in wanted}
        assert len(held) < len(list(hybrid.iterdir())) - 1


def test_status_doctor_and_logs_work_from_the_laptop(rig):
    (replica,) = json.loads(rig.run("rigserve", "status", "deploy", "--json").stdout)["replicas"]
    assert [stage["host"] for stage in replica["stages"]] == ["host-b", "host-a"]
    findings = json.loads(rig.run("rigserve", "doctor", "deploy", "--quick", "--json").stdout)["findings"]
    assert {finding["host"] for finding in findings} == {"host-a", "host-b"}
    assert "host-b rank" in rig.run("rigserve", "logs", "deploy", "-n", 0).stdout
    assert rig.run("rigserve", "logs", "deploy", "--bundle", "a bug.tar.gz").returncode == 0
    with tarfile.open(rig.deploy.parent / "a bug.tar.gz") as bundle:
        assert any(name.endswith("status.json") for name in bundle.getnames())


def test_a_config_for_another_model_is_refused_and_the_watch_ends_with_the_cause(rig):
    from rigserve.checkpoint.sample.model import write_sample

    write_sample(rig.folder / "newer", layers=4, real_attention=False, seed=1, nvfp4=True, shards=8)
    assert rig.run("rigserve", "checkpoint", "convert", rig.folder / "newer", rig.folder / "new").returncode == 0
    written = rig.run("rigserve", "configs", "deploy/rig.yaml", "--model", rig.folder / "new", *PLAN, "--out", "other")
    assert "source" not in yaml.safe_load((rig.deploy.parent / "other/glm.yaml").read_text())["applications"][0]["args"]
    rig.launch("serve deploy other/glm.yaml")
    watched = rig.run("rigserve", "status", "--watch", "deploy", timeout=START_S)
    print(watched.stdout, watched.stderr)
    assert (written.returncode, watched.returncode) == (0, 1)
    assert re.search(r"Host host-\w does not hold the planned model in .*the weights differ", watched.stderr)
