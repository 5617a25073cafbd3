"""Test what is done with a run's folder: predictions, comparison and calibration."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from rigserve.models import read_shape
from rigserve.placement import planner
from rigserve.placement.constants import FITTED
from rigserve.placement.cost.calibration import Measurement, calibrate
from rigserve.placement.cost.deployed import Deployed
from rigserve.placement.hardware.rig import load_rig
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.options import PlanOptions
from rigserve.validate.folder import RunFolder
from rigserve.validate.results import Decode, DecodeCell
from rigserve.validate.sections.reference import read_reference
from tests.validate.paced import Paced

RIG = Path(__file__).parents[2] / "ray_configs/rigs/cmp8.yaml"
PLAN = ("plan", RIG, "--model", "glm-5.3", "--layers", "22,20,20,16", "--context", "512K", "--mtp", 2)


@pytest.fixture(scope="module")
def deployed():
    rig, options = load_rig(RIG), PlanOptions(layers=(22, 20, 20, 16), context=524_288, mtp=2)
    return Deployed.of(planner.plan(rig, read_shape("glm-5.3"), options).plan, rig, PRESETS["glm-5.3"], 550_016)


def write_decode(path, **cells):
    folder = RunFolder(path)
    folder.prepare("m")
    listed = [DecodeCell(concurrency=int(name[1:]), **cell) for name, cell in cells.items()]
    folder.save(Decode(section="decode", model="m", cells=listed))
    return path


def test_a_rigs_run_stands_beside_its_predictions_and_calibrates_the_planner(cli, validate, deployed):
    described = json.loads(deployed.model_dump_json().replace('"cmp"', '"192.0.2.10"'))
    model = {"replicas": 1, "hosts": [{"host": "192.0.2.10", "driver": "580"}], "deployed": described}
    with Paced(tok_s=60, prefill_tok_s=700, pages={"/provenance.json": {"models": {"paced <b>|": model}}}) as server:
        options = ("--concurrency", 1, "--seconds", 0.5, "--contexts", 512, "--repeats", 1)
        done = validate(server, "provenance,decode,prefill", *options)
        assert validate(server, "quality").status == 0
        described["plan"]["layout"]["mtp"] = 1
        assert "another plan" in validate(server, "decode").err
    plan = (*PLAN, "--prompt-tokens", done.prefill["cells"][0]["prompt_tokens"], "--json")
    before, after = (json.loads(cli(*plan, *more).out) for more in ((), ("--calibrate", done.folder)))
    assert done.decode["cells"][0]["predicted_tok_s"] == before["predicted"]["decode_tok_s"]
    assert done.provenance["predicted_pool_tokens"] == before["kv_pool_tokens"]
    assert "| 8 | 135.5 | 22,20,20,16 at 160 W" in (done.folder / "report.md").read_text()
    assert "192.0.2.10" not in "".join(file.read_text() for file in done.folder.iterdir())

    fitted = (after["kv_pool_tokens"], after["predicted"]["decode_tok_s"], after["predicted"]["prefill_tok_s"])
    measured = (550_016, done.decode["cells"][0]["aggregate_tok_s"], done.prefill["cells"][0]["client_tok_s"])
    assert fitted == pytest.approx(measured, rel=0.01)
    assert "Predicted before" in cli(*PLAN, "--calibrate", done.folder).out


def test_a_shared_file_has_no_name_and_the_cost_models_fit_reads_it(cli, deployed, tmp_path):
    from scripts.published import shared_figures

    described = json.loads(deployed.model_dump_json().replace('"cmp"', '"alices-box"'))
    described["config"] |= {"base_model": "/home/alice/glm", "trained_by": "alice"}
    described["config"]["quantization_config"] |= {"calibration": {"data": "/home/alice/prompts.jsonl"}}
    host = {"host": "alices-box", "driver": "580.1", "versions": {"vllm": "0.35.0+alice", "alice": "1"}}
    model, file = {"replicas": 1, "hosts": [host], "deployed": described}, tmp_path / "run.json"
    with Paced(tok_s=60, prefill_tok_s=2000, pages={"/provenance.json": {"models": {"paced <b>|": model}}}) as server:
        options = ("--concurrency", 1, "--seconds", 0.5, "--contexts", 512, "--repeats", 1)
        assert cli("validate", server.url, "--share", file, *options).status == 0
    assert not re.search(r"alice|127\.0|paced|/", file.read_text()) and file.stat().st_size < 5000
    stored = Path(__file__).with_name("stored") / "shared-v1.json"
    for path in (file, stored):
        pool, decode, prefill = shared_figures([path])
        assert (pool.quoted, decode.quantity, prefill.quantity) == (550_016, "decode_tok_s", "prefill_tok_s")
        assert decode.predict(FITTED) == pytest.approx(deployed.pipeline().decode_tok_s())
    (tmp_path / "notes.txt").write_text("mine")
    assert cli("validate", server.url, "--share", tmp_path / "notes.txt").status == 2
    assert [path.name for path in sorted(tmp_path.iterdir())] == ["notes.txt", "run.json"]


def test_a_calibration_carries_over_to_a_layout_that_was_not_measured(deployed):
    truth, measured = replace(FITTED, launch_us=4, bandwidth_share=0.62, gemm_share=0.36), deployed.pipeline()
    asked = [Measurement("decode", 1, 0, 2.1), Measurement("streams", 8, 0), Measurement("prefill", 8192, 0)]
    constants = calibrate(measured, [each._replace(value=each.predict(measured, truth)) for each in asked])
    other = replace(measured, cuts=(0, 18, 38, 58, 78), engine=replace(measured.engine, mtp=0))
    for each in (asked[0], Measurement("prefill", 20_000, 0)):
        assert each.predict(other, constants) == pytest.approx(each.predict(other, truth), rel=0.05)
        assert each.predict(other) > 1.1 * each.predict(other, truth)


def test_a_run_of_another_engine_calibrates_the_plan_given_and_flagged_cells_do_not(cli, tmp_path):
    run = write_decode(tmp_path, c1={"aggregate_tok_s": 50}, c8={"aggregate_tok_s": 1, "flags": ["errors"]})
    plan = json.loads(cli(*PLAN, "--calibrate", run, "--json").out)
    assert plan["predicted"]["decode_tok_s"] == pytest.approx(50, rel=0.01)
    assert "taken to be this command's plan" in plan["calibration"]["notes"][0]
    write_decode(tmp_path, c1={"aggregate_tok_s": 50, "tokens_per_step": 3.5})
    assert "give --mtp" in cli(*PLAN, "--calibrate", run).err
    write_decode(tmp_path, c1={"aggregate_tok_s": 50_000})
    assert "made on this rig and model?" in cli(*PLAN, "--calibrate", run).err
    write_decode(tmp_path, c8={"aggregate_tok_s": 1, "flags": ["errors"]})
    assert "nothing to fit" in cli(*PLAN, "--calibrate", run).err


def test_compare_marks_noise(cli, tmp_path):
    def cells(*rates):
        return {f"c{n}": {"aggregate_tok_s": r, "standard_error_tok_s": 20 * (n == 3)} for n, r in enumerate(rates, 1)}

    runs = (
        write_decode(tmp_path / "a", **cells(100, 100, 100, 100)),
        write_decode(tmp_path / "b", **cells(104, 90, 130)),
    )
    verdicts = [row["verdict"] for row in json.loads(cli("validate", "compare", *runs, "--json").out)["figures"]]
    assert verdicts == ["within noise", "lower", "within noise", "not measured in B"]
    assert "| Decode at 2, tok/s | 100.0 | 90.0 | -10.0% | lower |" in cli("validate", "compare", *runs).out


@pytest.mark.parametrize(
    ("options", "file", "message"),
    [
        (("--only", "decod"), None, "decode"),
        (("--concurrency", "0,2"), None, "from 1 to 1024"),
        (("--contexts", "8,192"), None, "from 256"),
        (("--seconds", "nan"), None, "--seconds"),
        (("--out", "x" * 300), None, "too long"),
        (("--model", "other"), None, "no model 'other'"),
        ((), ("report.md", "My notes"), "not written by"),
        ((), ("decode.json", "{}"), "not written by"),
        ((), ("decode.json", '{"version": 2}'), "upgrade rigserve"),
        ((), ("decode.json", '{"section": "decode", "model": "other"}'), "holds a run of 'other'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(cli, tmp_path, options, file, message):
    if file:
        (tmp_path / file[0]).write_text(file[1])
    with Paced() as server:
        done = cli("validate", f"{server.url}/v1/", "--out", tmp_path, *options)
    assert (done.status, message in done.err, server.requests) == (2, True, 0), done.err
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [file] * bool(file)


def test_a_server_that_is_down_is_a_mistake(cli, tmp_path):
    with Paced() as server:
        pass
    done = cli("validate", server.url, "--out", tmp_path / "run")
    assert (done.status, "cannot list the models" in done.err, list(tmp_path.iterdir())) == (2, True, [])


def test_runs_and_references_stored_with_a_release_still_open(cli):
    stored = Path(__file__).with_name("stored")
    run = RunFolder.finished(stored / "run-v1")
    assert (len(run.sections), run.get(Decode).cells[0].concurrency) == (7, 1)
    assert Deployed.model_validate(run.sections["provenance"].deployed).plan.layout.split == (17, 13)
    assert "within noise" in cli("validate", "compare", run.path, run.path).out
    assert read_reference(stored / "reference-v1.json").top_k == 20
