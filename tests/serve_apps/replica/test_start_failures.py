"""A replica that cannot start says why, and gives its cards back."""

import json
import re
import shutil
import signal
from contextlib import suppress

import psutil
import pytest
import ray
from ray import serve

from rigserve.cluster.host.node import HOST_LABEL
from rigserve.cluster.runtime.local import local_cluster, on_loopback
from rigserve.cluster.state.progress import read_progress
from rigserve.cluster.state.replicas import read_records
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.plan import Layout, Stage
from rigserve.serve_apps.application import application
from rigserve.serve_apps.protocol.service import Service
from tests.servers import running, wait_for

pytestmark = [pytest.mark.long, pytest.mark.engine]

LAYOUT = Layout(tp=1, stages=[Stage(gpu="cpu", layers=4)] * 2, context=256)
HOLD = """
import os, time
import wrapt

def hold(original, instance, args, kwargs):
    while not os.path.exists({gate!r}):
        time.sleep(0.2)
    return original(*args, **kwargs)

wrapt.register_post_import_hook(lambda module: wrapt.wrap_function_wrapper(module, {name!r}, hold), {module!r})
"""


@pytest.fixture
def gate(request, monkeypatch, tmp_path):
    """In the cluster's processes, the function that the parameter names waits until this file exists."""
    module, name = request.param.split(":")
    (tmp_path / "sitecustomize.py").write_text(HOLD.format(module=module, name=name, gate=str(tmp_path / "open")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    return tmp_path / "open"


@pytest.fixture
def deploy(request):
    def start(model, **settings):
        service = Service(served_name="m", model=str(model), layout=LAYOUT, **settings)
        serve.start(proxy_location="Disabled")
        target = serve.RunTarget(application(service))
        serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)

    names = getattr(request, "param", ["desk"])
    with local_cluster([on_loopback(logical_host(name, 2), on_cpu=True) for name in names]):
        yield start
        serve.shutdown()


def first_failure():
    return wait_for(
        lambda: next((each.failure for each in read_progress().values() if each.failure), None), 400, "a failure"
    )


def ranks():
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * ("ray::Rank" in " ".join(process.cmdline()))
    return found


@pytest.mark.parametrize("gate", ["vllm.v1.executor.ray_executor_v2:RayWorkerProc.__init__"], indirect=True)
def test_stalled_ranks_fail_the_start_by_its_deadline_and_are_named(gate, deploy, tiny_glm):
    deploy(tiny_glm, start_deadline_s=120)
    started = wait_for(lambda: len(found := ranks()) == 2 and found, 140, "the ranks")
    expected = "not started after 120 s: rank 0 on host desk is starting ranks; rank 1 on host desk is starting ranks"
    assert first_failure().message.startswith(expected)
    wait_for(lambda: not running(started), 60, "the ranks to end")


@pytest.mark.parametrize("gate", ["vllm.v1.engine.core:EngineCore.__init__"], indirect=True)
def test_a_rank_that_the_engine_cannot_reach_is_named(gate, deploy, tiny_glm):
    deploy(tiny_glm)
    started = wait_for(lambda: len(found := ranks()) == 2 and found, 300, "the ranks")
    started[1].send_signal(signal.SIGSTOP)
    gate.touch()
    assert re.search(r"rank \d on host desk does not answer", first_failure().message)
    wait_for(lambda: not running(started), 60, "the ranks to end")


def test_a_ranks_own_error_reaches_the_user(deploy, tiny_glm, tmp_path):
    model = shutil.copytree(tiny_glm, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"kv_lora_rank": 256}))
    deploy(model)
    assert "this model has (256, 64, 128)" in first_failure().message


def test_a_pool_below_the_context_names_one_that_would_fit(deploy, tiny_glm):
    deploy(tiny_glm, vllm_args=["--num-gpu-blocks-override=3"])
    assert "room for 128 tokens of KV cache, and the context is 256. A context of 126 would" in first_failure().message


@pytest.mark.parametrize("gate", ["torch.distributed:isend"], indirect=True)
def test_a_hop_that_hangs_fails_the_start_before_the_load_and_names_its_cards(gate, deploy, tiny_glm):
    deploy(tiny_glm, connect_deadline_s=20)
    assert first_failure().message.startswith("still checking links after 20 s, on GPU 0, 1 of host desk.")


def test_a_host_without_the_model_is_named_and_nothing_is_reserved(deploy):
    deploy("/no/such/model")
    failure = first_failure()
    assert failure.is_user_error
    assert "Host desk: there is no config.json in /no/such/model" in failure.message
    assert ray.available_resources()["GPU"] == 2


@pytest.mark.parametrize("deploy", [["a-short", "b-whole", "c-bare"]], indirect=True)
def test_hosts_that_lack_a_shard_or_the_whole_model_do_not_stop_the_start(deploy, tiny_glm, tmp_path, monkeypatch):
    def on_the_bare_host(target, ray_actor_options, **options):
        if "name" in options:
            ray_actor_options |= {"label_selector": {HOST_LABEL: "c-bare"}}
        return deployment(target, ray_actor_options=ray_actor_options, **options)

    deployment, short = serve.deployment, shutil.copytree(tiny_glm, tmp_path / "short")
    monkeypatch.setattr(serve, "deployment", on_the_bare_host)
    min(short.glob("*.safetensors")).write_bytes(b"")
    deploy("/no/such/model", model_paths={"a-short": str(short), "b-whole": str(tiny_glm)})
    (record,) = wait_for(lambda: [each for each in read_records()[0] if each.serving], 400, "a replica")
    assert {stage["host"] for stage in record.stages} == {"b-whole"}
    assert "Host a-short cannot load its stages" in " ".join(record.notes)
    assert (read_records()[1], ray.available_resources()["GPU"]) == ([], 4)
