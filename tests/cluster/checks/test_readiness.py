"""Test what a host does before its first load, with a fake driver and fake plugin processes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rigserve.cluster.checks import passed_checks, readiness, self_checks
from rigserve.cluster.checks.plugin_process import PluginProcessError, run_plugin
from rigserve.cluster.checks.readiness import ModelNeeds
from rigserve.cluster.host.probe import probe_host
from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.models.recognise import family_of
from rigserve.placement.plan import Assignment, Layout, Plan, Stage, StagePlacement
from rigserve.placement.tuning import tuning_file
from rigserve.placement.tuning.workload import KernelShapes, kernel_shapes_of
from rigserve.serve_apps.replica.preparing import needs_of
from tests import fake_nvml
from tests.fake_nvml import FakeGpu
from tests.servers import running, wait_for

GLM, PLAIN = ModelNeeds(sparse=True, exl3=False, marlin=True), ModelNeeds(sparse=False, exl3=False, marlin=False)
BLACKWELL = {"name": "NVIDIA RTX PRO 6000 Blackwell", "capability": (12, 0), "total_mib": 97_887}


class Machine:
    """This fakes a host of four cards. It records each plugin process, and answers it from `outcomes`."""

    def __init__(self, monkeypatch, folder):
        self.monkeypatch, self.folder = monkeypatch, folder
        self.ran, self.phases, self.arguments, self.outcomes = [], [], {}, {}
        monkeypatch.setenv("RIGSERVE_STATE_DIR", str(folder))
        monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
        for module in (self_checks, readiness):
            monkeypatch.setattr(module, "run_plugin", self._run)
        self.fit([FakeGpu(bus) for bus in range(1, 5)])

    def fit(self, gpus, **driver):
        fake_nvml.install(self.monkeypatch, gpus, **driver)
        self.host = probe_host("cmp")

    def _run(self, module, arguments, uuids, env, limit_s):
        name = "tuning" if module == "rigserve.patches.tuning" else arguments[0]
        self.ran.append((name, uuids))
        self.arguments[name] = arguments
        if isinstance(outcome := self.outcomes.get(name), Exception):
            raise outcome
        if name == "tuning":
            key = KernelShapes.model_validate_json(arguments[0]).key
            tuning_file.update(readiness.card_name(uuids[0]), {"workloads": {key: arguments[1]}})
        return json.dumps([outcome or ["ok", "fine"]])

    def launch(self, tp=2, dcp=1, kernels="portable", **settings):
        self.host = self.host.model_copy(update=settings)
        groups = [range(first, first + tp) for first in range(0, self.host.gpu_count, tp)]
        placements = [
            StagePlacement(host="cmp", gpus=g, uuids=[self.host.uuids[gpu] for gpu in g], link="PIX") for g in groups
        ]
        stage = Stage(gpu="any", layers=1, kv_cache="fp8", kernels=kernels)
        layout = Layout(tp=tp, dcp=dcp, stages=[stage] * len(placements), context=64, mtp=2, draft_weights="int8")
        plan = Plan(layout=layout, assignment=Assignment(placements=placements))
        return Launch(plan=plan, host_settings={"cmp": HostSettings.of(self.host, "/model")}, on_cpu=False)

    def problems(self, needs=GLM, **settings):
        self.ran, self.phases, launch = [], [], self.launch(**settings)
        return readiness.problems(self.host, launch, needs, self.phases.append)

    def tune(self, allowed=True, **settings):
        self.ran, self.phases, launch = [], [], self.launch(**settings)
        layout = launch.plan.layout
        workloads = [kernel_shapes_of(PRESETS["glm-5.3"], layout, stage) for stage in layout.stages]
        return readiness.tune(launch, workloads, allowed, self.phases.append)

    @property
    def names(self):
        return sorted(name for name, _ in self.ran)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


def test_the_first_load_checks_the_plans_kernels_and_with_p2p_its_links(machine):
    assert (machine.problems(), machine.names, machine.phases) == ([], ["kernels"], ["checking the cards"])
    asked = json.loads(machine.arguments["kernels"][1])
    assert asked == {"gpus": [0, 1, 2, 3], "caches": ["fp8"], "dcp": False, "exl3": False}
    assert (machine.problems(p2p=True), machine.names) == ([], ["collectives", "peers"])
    paths = Launch.model_validate(json.loads(machine.arguments["collectives"][1])["launch"])
    assert (paths.plan.assignment, paths.rank_env(0)["NCCL_P2P_DISABLE"]) == (machine.launch().plan.assignment, "0")
    assert (machine.problems(), machine.names, machine.phases) == ([], [], [])


def test_a_model_that_runs_none_of_our_kernels_needs_no_check(machine):
    assert (machine.problems(PLAIN), machine.names) == ([], [])


@pytest.mark.parametrize("change", ["driver", "card", "release", "variable"])
def test_a_pass_lasts_until_what_it_rests_on_changes(machine, monkeypatch, change):
    machine.problems(p2p=True)
    gpus = [FakeGpu(bus) for bus in (1, 2, 3, 9 if change == "card" else 4)]
    machine.fit(gpus, p2p=True, driver="595.1" if change == "driver" else "580.65.06")
    if change == "release":
        monkeypatch.setattr(passed_checks, "release", lambda: "next")
    machine.problems(env={"NCCL_PROTO": "Simple"} if change == "variable" else {})
    assert machine.names == ["collectives", "kernels", "peers"]


def test_a_failed_check_names_the_cards_and_runs_again(machine):
    machine.outcomes["collectives"] = PluginProcessError("did not end within 300 s", hung=True)
    machine.outcomes["kernels"] = ["fail", "on GPU 2, the indexer is off by 100%"]
    kernels, links = machine.problems(p2p=True)
    assert "on GPU 2, the indexer is off" in kernels
    assert "on GPU 0, 1, 2, 3 did not end within 300 s. Look for Xids" in links
    machine.outcomes.clear()
    assert (machine.problems(), machine.names) == ([], ["collectives", "kernels"])


def test_a_damaged_record_of_passes_only_costs_the_checks(machine):
    machine.problems()
    (machine.folder / "checks.json").write_text("{")
    assert [(machine.problems(), machine.names) for _ in range(2)] == [([], ["kernels"]), ([], [])]


def test_a_record_of_passes_stored_with_a_release_still_opens(machine):
    shutil.copy(Path(__file__).parents[1] / "stored/checks-v1.json", machine.folder / "checks.json")
    assert passed_checks.passed() == ["0123456789abcdef0123456789abcdef"]


def toolkit(folder, release):
    (nvcc := folder / "cuda/bin/nvcc").parent.mkdir(parents=True, exist_ok=True)
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
    nvcc.chmod(0o755)
    return {"CUDA_HOME": str(folder / "cuda"), "PATH": str(Path(sys.executable).parent)}


def test_stock_kernels_are_refused_on_a_host_that_cannot_build_them(machine, tmp_path):
    (problem,) = {each.partition("kernels: ")[2] for each in machine.problems(kernels="stock")}
    assert problem.startswith("vLLM has no sparse attention for sm_80. To use ours")
    machine.fit([FakeGpu(bus, **BLACKWELL) for bus in (1, 2)], cuda=13020)
    for env, words in (
        ({"CUDA_HOME": str(tmp_path / "nowhere")}, "they need nvcc 12.9 or later, and the host has none"),
        (toolkit(tmp_path / "old", "12.4"), "nvcc is release 12.4"),
        (toolkit(tmp_path / "new", "13.0") | {"PATH": "/nowhere"}, "`ninja`"),
    ):
        (problem,) = machine.problems(kernels="stock", env=env)
        assert problem.startswith("GPU 0, 1 cannot run the `stock` kernels") and words in problem
    assert machine.problems(kernels="stock", env=toolkit(tmp_path / "new", "13.0")) == []
    assert machine.problems(kernels="portable", env={"CUDA_HOME": str(tmp_path / "nowhere")}) == []


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize(
    ("version", "starts", "works"), [(13020, True, True), (13010, True, False), (13020, False, False)]
)
def test_an_old_driver_is_refused_unless_compatibility_libraries_work(machine, tmp_path, version, starts, works):
    machine.fit([FakeGpu(bus, **BLACKWELL) for bus in (1, 2)])
    (problem,) = machine.problems()
    assert ("Install 595" in problem, machine.names) == (True, [])
    assert machine.problems(PLAIN) == []
    source = f"int cuInit(int f) {{ return {0 if starts else 804}; }}"
    source += f"int cuDriverGetVersion(int *v) {{ *v = {version}; return 0; }}"
    subprocess.run(["gcc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=source, text=True, check=True)
    assert machine.problems(env={"LD_LIBRARY_PATH": str(tmp_path)}) == ([] if works else [problem])


def test_a_host_tunes_once_for_each_card_tp_dcp_and_release(machine, monkeypatch):
    assert (machine.tune(), machine.names, machine.phases) == ([None, None], ["tuning"], ["tuning kernels"])
    assert (machine.tune(), machine.names, machine.phases) == ([None, None], [], [])
    for settings in ({"tp": 4}, {"tp": 2, "dcp": 2}):
        assert (set(machine.tune(**settings)), machine.names) == ({None}, ["tuning"])
    assert (machine.tune(), machine.names) == ([None, None], [])
    monkeypatch.setattr(readiness, "release", lambda: "next")
    assert (machine.tune(), machine.names) == ([None, None], ["tuning"])


def test_each_model_of_card_on_a_host_is_tuned_on_one_of_its_own(machine):
    machine.fit([FakeGpu(1), FakeGpu(2), FakeGpu(3, **BLACKWELL), FakeGpu(4, **BLACKWELL)])
    machine.tune()
    assert sorted(uuids for _, uuids in machine.ran) == [[machine.host.uuids[0]], [machine.host.uuids[2]]]


def test_a_host_that_does_not_tune_says_why(machine):
    assert (set(machine.tune(allowed=False)), machine.names) == ({"tuning is turned off"}, [])
    machine.outcomes["tuning"] = PluginProcessError("did not end within 600 s", hung=True)
    assert (set(machine.tune()), machine.names) == ({"tuning did not end within 600 s"}, ["tuning"])
    (path := tuning_file.path_for("NVIDIA CMP 170HX")).parent.mkdir(exist_ok=True)
    path.write_text("{")
    assert ("is damaged" in machine.tune()[0], machine.names, path.read_text()) == (True, [], "{")


def test_an_earlier_releases_tuning_is_kept_beside_the_new_one(machine):
    stored = Path(__file__).parents[2] / "patches/stored/tuning/Card-v1.json"
    (path := tuning_file.path_for("NVIDIA CMP 170HX")).parent.mkdir()
    shutil.copy(stored, path)
    assert (machine.tune(), machine.names) == ([None, None], ["tuning"])
    assert json.loads(path.read_text())["projections"] == json.loads(stored.read_text())["projections"]


def test_a_plugin_process_that_hangs_is_ended_with_its_children(tmp_path):
    child = "import subprocess; p = subprocess.Popen(['sleep', '60']); open({!r}, 'w').write(str(p.pid)); p.wait()"
    (tmp_path / "hangs.py").write_text(child.format(str(tmp_path / "pid")))
    (tmp_path / "crashes.py").write_text("raise SystemExit('no C compiler')")
    with pytest.raises(PluginProcessError, match=r"^failed \(no C compiler\)$"):
        run_plugin("crashes", [], [], {"PYTHONPATH": str(tmp_path)}, 30)
    with pytest.raises(PluginProcessError, match="did not end within 2 s"):
        run_plugin("hangs", [], [], {"PYTHONPATH": str(tmp_path)}, 2)
    pid = int((tmp_path / "pid").read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or not running([psutil.Process(pid)]), 5, "the child to end")


@pytest.mark.parametrize(
    ("preset", "on_ampere", "on_blackwell"),
    [
        ("qwen3.8-27b", None, None),
        ("deepseek-v4.1-flash", None, "need nvcc"),
        ("deepseek-v4-flash", "Hopper", "need nvcc"),
    ],
)
def test_a_family_on_vllms_kernels_is_refused_where_they_would_not_start(
    machine, tmp_path, preset, on_ampere, on_blackwell
):
    family = family_of(PRESETS[preset])
    layout = Layout(family=family.NAME, tp=1, stages=[Stage(gpu="any", layers=1)], context=64)
    for card, words in (({}, on_ampere), (BLACKWELL, on_blackwell)):
        machine.fit([FakeGpu(bus, **card) for bus in (1, 2)], cuda=13020)
        found = machine.problems(needs_of(PRESETS[preset], layout), kernels="stock", env={"CUDA_HOME": str(tmp_path)})
        assert [words in problem for problem in found] == [True] * bool(words)
