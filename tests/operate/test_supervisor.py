"""Test the supervisor's decisions. Only the clock, the process table, NVML and the call to Serve are fake."""

import json
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from rigserve.cluster.host.node import RECORD_VARIABLE, Node
from rigserve.cluster.host.probe import probe_host
from rigserve.cluster.host.quarantine import open_quarantine
from rigserve.common.errors import StartError
from rigserve.operate import supervisor
from tests import fake_nvml
from tests.fake_nvml import FakeGpu

GLM, OTHER = {"name": "rigserve", "args": {"served_name": "glm"}}, {"name": "other", "args": {}}
SAVED = {"proxy_location": "Disabled", "applications": [GLM]}
FATAL_XID = "[9.5] NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.\n"


class FakeProcess:
    def __init__(self, name, children=(), env=None):
        self.name, self._children, self._env, self.alive = name, list(children), env, True

    def children(self, recursive):
        return list(self._children)

    def environ(self):
        return self._env

    def kill(self):
        self.alive = False


def serve_with(*applications):
    """Build Serve's answer to a GET from (config, status) pairs. A config of None means a deployment from Python."""
    listed = {str(n): {"deployed_app_config": each, "status": status} for n, (each, status) in enumerate(applications)}
    return {"proxy_location": "Disabled", "http_options": None, "applications": listed}


EMPTY, DEPLOYING = serve_with(), serve_with((GLM, "DEPLOYING"))
RUNNING, FAILED = serve_with((GLM, "RUNNING")), serve_with((GLM, "DEPLOY_FAILED"))


class FakeHost:
    """This fakes a host with one card, whose Ray has a worker that only the raylet knows about."""

    def __init__(self, monkeypatch, folder: Path):
        self.file, self.kernel_log = folder / "state/deployed.json", folder / "kern.log"
        self.kernel_log.touch()
        monkeypatch.setenv("RIGSERVE_STATE_DIR", str(self.file.parent))
        monkeypatch.setenv("RIGSERVE_KERNEL_LOG", str(self.kernel_log))
        fake_nvml.install(monkeypatch, [FakeGpu(1)])
        self.host, self.worker, self.agent_child = probe_host("rig"), FakeProcess("worker"), FakeProcess("child")
        self.env, self.calls = {}, []
        self.raylet, self.gcs = FakeProcess("raylet", [self.worker], self.env), FakeProcess("gcs_server")
        self.marked = [self.raylet, self.gcs, FakeProcess("agent", [self.agent_child])]
        monkeypatch.setattr(supervisor, "find_marked", self._find_marked)
        monkeypatch.setattr(supervisor, "_call_serve", self._call_serve)
        monkeypatch.setattr(supervisor, "time", SimpleNamespace(sleep=self._sleep))
        monkeypatch.setattr(psutil, "wait_procs", lambda processes, timeout: None)

    def _find_marked(self, variable, name=None):
        return [each for each in self.marked if each.alive and name in (None, each.name)]

    def _call_serve(self, method, config=None):
        if method != "GET":
            return self.calls.append((method, config))
        if isinstance(self.answers[0], Exception):
            raise self.answers[0]
        return self.answers[0]

    def _sleep(self, seconds):
        self.answers.pop(0)
        if not self.answers:
            self.ending()

    def supervise(self, *answers, saved=None, head=True, fresh=True, on_cpu=False, ending=None):
        """Run one poll for each of Serve's answers, and then call `ending`, which by default kills the raylet."""
        if saved:
            self.file.parent.mkdir()
            self.file.write_text(saved if isinstance(saved, str) else json.dumps(saved))
        self.env[RECORD_VARIABLE] = Node(host=self.host, on_cpu=on_cpu).model_dump_json()
        self.answers, self.ending = list(answers), ending or self.raylet.kill
        with pytest.raises(StartError, match="Ray has ended"):
            supervisor.supervise(head, fresh)
        assert not self.answers, "the supervisor stopped early"

    @property
    def saved(self):
        return json.loads(self.file.read_text()) if self.file.exists() else None


@pytest.fixture
def host(monkeypatch, tmp_path):
    return FakeHost(monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("answers", "saved"),
    [
        pytest.param([EMPTY, DEPLOYING, RUNNING], SAVED, id="running"),
        pytest.param([DEPLOYING, FAILED], None, id="never ran"),
        pytest.param([serve_with((GLM, "RUNNING"), (OTHER, "DEPLOYING"))], None, id="partly running"),
        pytest.param([serve_with((GLM, "RUNNING"), (None, "DEPLOYING"))], SAVED, id="beside one from Python"),
        pytest.param([RUNNING, serve_with((OTHER, "RUNNING"))], SAVED | {"applications": [OTHER]}, id="replaced"),
        pytest.param([RUNNING, serve_with((OTHER, "DEPLOY_FAILED"))], SAVED, id="failed replacement"),
        pytest.param([RUNNING, FAILED], SAVED, id="failed later"),
        pytest.param([RUNNING, EMPTY, EMPTY], None, id="shut down"),
    ],
)
def test_the_head_saves_the_last_config_that_ran_until_it_is_shut_down(host, answers, saved):
    host.supervise(*answers)
    assert (host.saved, host.calls) == (saved, [])


def test_an_unchanged_config_is_not_written_again(host):
    host.supervise(RUNNING, saved=SAVED)
    assert host.file.read_text() == json.dumps(SAVED)  # The supervisor would have indented it.


@pytest.mark.parametrize(
    ("answers", "calls"),
    [
        pytest.param([EMPTY, DEPLOYING, RUNNING], [("PUT", SAVED)], id="at once"),
        pytest.param([EMPTY, FAILED, EMPTY], [("PUT", SAVED), ("DELETE", None), ("PUT", SAVED)], id="late worker"),
        pytest.param([ConnectionError("Serve did not answer"), EMPTY], [("PUT", SAVED)], id="late dashboard"),
        pytest.param([serve_with((OTHER, "DEPLOY_FAILED"))], [], id="the user's own config"),
        pytest.param([serve_with((None, "RUNNING"))], [], id="an application from Python"),
    ],
)
def test_a_new_head_deploys_the_saved_config_but_never_over_another(host, answers, calls):
    host.supervise(*answers, saved=SAVED)
    assert (host.calls, host.saved) == (calls, SAVED)


def test_a_ray_that_was_already_running_gets_no_old_config(host):
    host.supervise(EMPTY, saved=SAVED, fresh=False)
    assert (host.calls, host.saved) == ([], None)


@pytest.mark.parametrize("text", ["{", "\0\0", "[1]", '{"applications": 3}', pytest.param("[" * 10**5, id="deep")])
def test_a_damaged_config_is_reported_once_and_kept_and_does_not_end_ray(host, capsys, text):
    host.supervise(EMPTY, FAILED, EMPTY, saved=text)
    (message,) = capsys.readouterr().out.splitlines()
    assert str(host.file) in message
    assert "Run `serve deploy`" in message
    assert (host.calls, host.file.read_text()) == ([], text)


def test_a_damaged_config_is_replaced_by_the_next_that_runs(host):
    host.supervise(EMPTY, RUNNING, saved="{")
    assert host.saved == SAVED


def test_a_lasting_error_is_printed_once_each_time_that_it_begins(host, capsys):
    error = ConnectionError("Serve did not answer")
    host.supervise(error, error, EMPTY, error)
    assert capsys.readouterr().out.splitlines() == [str(error)] * 2


def test_a_worker_host_needs_no_gcs_and_deploys_nothing(host):
    host.gcs.kill()
    host.supervise(EMPTY, saved=SAVED, head=False)
    assert host.calls == []


@pytest.mark.parametrize("process", ["raylet", "gcs"])
def test_when_ray_ends_its_leftovers_and_orphaned_workers_are_killed(host, process):
    host.supervise(EMPTY, ending=getattr(host, process).kill)
    assert [each.name for each in (*host.marked, host.worker, host.agent_child) if each.alive] == []


def test_stopping_the_unit_stops_ray(host):
    def sigterm():
        raise SystemExit

    with pytest.raises(SystemExit):
        host.supervise(RUNNING, ending=sigterm)
    assert (host.raylet.alive, host.worker.alive, host.saved) == (False, False, SAVED)


@pytest.mark.parametrize(("on_cpu", "quarantined"), [(False, ["0000:01:00"]), (True, [])])
def test_a_fatal_xid_is_recorded_without_waiting_for_a_load(host, on_cpu, quarantined):
    host.kernel_log.write_text(FATAL_XID)
    host.supervise(EMPTY, head=False, on_cpu=on_cpu)
    with open_quarantine() as record:
        assert list(record.quarantined) == quarantined


def test_a_fatal_xid_is_recorded_while_nvml_hangs(host, monkeypatch):
    library, released = fake_nvml.install(monkeypatch, [FakeGpu(1)]), threading.Event()

    def hang(flags):
        host.kernel_log.write_text(FATAL_XID)
        released.wait(5)
        released.set()
        raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)

    library._calls["InitWithFlags"] = hang
    monkeypatch.setattr(supervisor, "_POLL_S", 0.2)
    host.supervise(EMPTY, EMPTY, head=False)
    still_hung = not released.is_set()
    released.set()
    with open_quarantine() as record:
        assert (list(record.quarantined), still_hung) == (["0000:01:00"], True)


def test_a_broken_driver_does_not_end_ray(host, monkeypatch):
    fake_nvml.install(monkeypatch, [FakeGpu(1)], errors={"InitWithFlags": pynvml.NVML_ERROR_DRIVER_NOT_LOADED})
    host.supervise(RUNNING)
    assert host.saved == SAVED
