"""Tests the processes that start before the replica has imported vLLM."""

import json
import subprocess
import sys
from multiprocessing import active_children
from types import SimpleNamespace

import psutil
import pytest

from rigserve.patches.executor.engine_process import get_mp_context, waiting_process
from tests.patches.executor.tasks import describe_process
from tests.servers import running, wait_for

MODULE = "wave"
"""Nothing else imports this."""


@pytest.fixture
def new_children():
    before = set(active_children())
    return lambda: list(set(active_children()) - before)


def run_task(path, numa_bind=None, tensor_queue=None):
    config = SimpleNamespace(parallel_config=SimpleNamespace(numa_bind=numa_bind))
    kwargs = {"path": path, "module": MODULE, "vllm_config": config, "tensor_queue": tensor_queue}
    process = get_mp_context().Process(target=describe_process, name="EngineCore", kwargs=kwargs)
    process.start()
    process.join(60)
    return json.loads(path.read_text())


def test_the_waiting_process_runs_the_task_in_the_environment_of_that_time(tmp_path, monkeypatch, new_children):
    with waiting_process([MODULE]):
        (waiting,) = new_children()
        monkeypatch.setenv("SET_LATER", "yes")
        seen = run_task(tmp_path / "seen")
    assert seen == {"pid": waiting.pid, "name": "EngineCore", "imported": True, "collects": True, "SET_LATER": "yes"}


@pytest.mark.parametrize("option", ["numa_bind", "tensor_queue"])
def test_a_task_that_needs_a_launch_of_its_own_gets_one_and_the_waiting_process_ends(tmp_path, option, new_children):
    with waiting_process([MODULE]):
        seen = run_task(tmp_path / "seen", **{option: option == "numa_bind" or get_mp_context().Queue()})
    assert (seen["imported"], new_children()) == (False, [])


def test_a_start_that_fails_leaves_no_process(new_children):
    with pytest.raises(ValueError, match="refused"), waiting_process([MODULE]):
        raise ValueError("refused")
    assert new_children() == []


def test_nothing_imports_vllm_before_the_processes_start_and_the_waiting_one_ends_with_its_parent():
    script = """
import multiprocessing, sys
from rigserve.patches.executor import early
with early.waiting_process([]):
    print(multiprocessing.active_children()[0].pid, *{"torch", "vllm"} & sys.modules.keys(), flush=True)
    input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        pid, *imported = parent.stdout.readline().split()
        waiting = psutil.Process(int(pid))
        parent.kill()
    wait_for(lambda: not running([waiting]), 60, "the waiting process to end")
    assert imported == []


def test_ranks_inherit_the_variables_that_vllms_own_would():
    from vllm.v1.executor.ray_utils import WORKER_SPECIFIC_ENV_VARS

    from rigserve.patches.executor.early import OWN_VARIABLES

    assert {name for name in WORKER_SPECIFIC_ENV_VARS if name.startswith("VLLM_")} == OWN_VARIABLES
