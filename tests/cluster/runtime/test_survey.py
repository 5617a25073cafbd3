"""Test that a fault on one host rules out only that host. Ray's tasks run in this process, with each host's record."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray

from rigserve.cluster.host.node import HOST_LABEL, RECORD_VARIABLE, Node
from rigserve.cluster.runtime import survey as surveying
from rigserve.cluster.state import replicas
from rigserve.operate.doctor import examine, examine_cluster
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.plan import Layout, Stage
from rigserve.serve_apps.protocol.service import Model
from rigserve.serve_apps.replica.launching import survey

LAYOUT = Layout(tp=1, stages=[Stage(gpu="cpu", layers=4)], context=64)
SILENT = object()


def record(name):
    return Node(host=logical_host(name, 1), on_cpu=True).model_dump_json()


@pytest.fixture
def rig(monkeypatch, tmp_path):
    """Join a head and a spare host. The spare's task number `fails_at`, counted from 1, ends with `failure`."""
    rig = SimpleNamespace(records={name: record(name) for name in ("head", "spare")}, fails_at=0, tasks=0)
    for name in rig.records:
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text("{}")
    paths = {name: str(tmp_path / name) for name in rig.records}
    rig.model = Model(served_name="m", model=paths["head"], model_paths=paths, layout=LAYOUT)

    def run_on(node_id, function, *args):
        rig.tasks += node_id == "spare"
        if node_id == "spare" and rig.tasks == rig.fails_at:
            return [rig.failure]
        with monkeypatch.context() as there:
            there.setenv(RECORD_VARIABLE, rig.records[node_id])
            try:
                return [function(*args)]
            except Exception as error:
                return [raised(error)]

    def get(reply, timeout=None):
        if isinstance(reply[0], Exception):
            raise reply[0]
        return reply[0]

    def nodes():
        return [{"NodeID": n, "Alive": True, "Labels": {HOST_LABEL: n}, "NodeManagerPort": 1} for n in rig.records]

    monkeypatch.setenv(RECORD_VARIABLE, rig.records["head"])
    monkeypatch.setattr(surveying, "_known", {})
    monkeypatch.setattr(surveying, "_run_on", run_on)
    monkeypatch.setattr(ray, "nodes", nodes)
    monkeypatch.setattr(ray, "get", get)
    monkeypatch.setattr(ray, "wait", lambda replies, **_: ([each for each in replies if each[0] is not SILENT], []))
    monkeypatch.setattr(ray, "cancel", lambda reply, force: None)
    return rig


def raised(error):
    return ray.exceptions.RayTaskError("task", "Traceback (most recent call last): ...", error).as_instanceof_cause()


def only_fault(rig):
    found = survey(rig.model)
    assert [node.host.name for node in found.nodes_for(LAYOUT)] == ["head"]
    (fault,) = found.faults
    assert fault.startswith("Host spare")
    assert "Traceback" not in fault
    return fault


@pytest.mark.parametrize("task", [1, 2, 3], ids=["record", "model", "preflight"])
@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (raised(OSError(errno.ESTALE, "Stale file handle")), "Stale file handle"),
        (raised(ImportError("No module named 'pynvml'")), "No module named"),
        (ray.exceptions.OutOfMemoryError("The node ran low on memory.\nMore."), "low on memory"),
        (ray.exceptions.WorkerCrashedError(), "worker died"),
        (SILENT, "did not answer within 60 s"),
    ],
    ids=range(5),
)
def test_any_error_on_a_host_rules_out_that_host_with_the_reason_until_it_passes(rig, task, failure, words):
    rig.fails_at, rig.failure = task, failure
    assert words in only_fault(rig)
    assert len(survey(rig.model).nodes) == 2


@pytest.mark.parametrize("name", ["config.json", "model-2.safetensors"])
def test_a_model_file_that_cannot_be_read_rules_out_its_host(rig, tmp_path, monkeypatch, name):
    (path := tmp_path / "spare" / name).touch()
    real_open = os.open

    def refusing(file, *args, **options):
        if Path(file) == path:  # Root may read a file of any mode.
            raise PermissionError(errno.EACCES, "Permission denied", str(file))
        return real_open(file, *args, **options)

    monkeypatch.setattr(os, "open", refusing)
    assert f"cannot read {path}: Permission denied" in only_fault(rig)


def test_a_model_path_that_the_system_refuses_is_named_by_the_survey_and_the_doctor(rig):
    rig.model.model_paths["spare"] = path = "/" + "x" * 300
    assert "File name too long" in only_fault(rig)
    node = Node(host=logical_host("spare", 1).model_copy(update={"model_path": path}), on_cpu=True)
    assert "File name too long" in {each.check: each.message for each in examine(node, True).findings}["weights"]


def test_a_record_from_a_later_release_rules_out_its_host(rig, monkeypatch):
    rig.records["spare"] = rig.records["spare"].replace("{", '{"new": 1,', 1)
    assert "another release" in only_fault(rig)
    monkeypatch.setattr(replicas, "read_records", lambda: ([], []))
    found = examine_cluster(True, ["head", "spare"], False)
    assert ("another release" in found["spare"][0].message, len(found["head"]) > 1) == (True, True)


def test_two_hosts_of_one_name_rule_out_only_each_other(rig):
    rig.records["twin"] = record("spare")
    assert "two hosts have joined" in only_fault(rig)
