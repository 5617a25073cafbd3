"""Tests that the commands which plan agree on a layout for several replicas, and what `configs` keeps of its flags."""

import json
import shlex

import pytest
import yaml
from typer.testing import CliRunner

from rigserve.cli.main import app
from rigserve.common.errors import UserError
from rigserve.placement.hardware.rig import dump_rig, load_rig
from tests.placement.examples import RIGS

PUBLISHED = ["--model", "glm-5.3", "--tp", "2", "--layers", "30,12,12,12,12"]
CARDS = ["rtx-pro-6000"] + ["cmp-170hx"] * 4


def run(*args):
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False).stdout


def stored(folder):
    return yaml.safe_load((folder / "glm53.yaml").read_text())["applications"][0]["args"]


@pytest.fixture
def doubled(tmp_path):
    """Return a rig file with two Blackwell hosts and two CMP hosts."""
    rig = load_rig(RIGS / "cmp8-blackwell2.yaml")
    twins = [each.model_copy(update={"name": f"{each.name}2", "address": f"{each.address}0"}) for each in rig.hosts]
    (path := tmp_path / "rig.yaml").write_text(dump_rig(rig.model_copy(update={"hosts": (*rig.hosts, *twins)})))
    return path


@pytest.mark.parametrize("flags", ["--min-replicas 2", "--max-replicas 2", "--max-replicas 5"])
def test_configs_and_plan_leave_a_blackwell_host_for_each_replica(doubled, tmp_path, flags):
    said = run("configs", doubled, *PUBLISHED, "--out", tmp_path, *flags.split())
    layout = stored(tmp_path)["layout"]
    assert [stage["gpu"] for stage in layout["stages"]] == CARDS
    assert ("This plan is for 2 replica(s)" in said) == flags.endswith("5")
    shown = json.loads(run("plan", doubled, *PUBLISHED, "--replicas", 2, "--json"))
    assert [{key: stage[key] for key in layout["stages"][0]} for stage in shown["stages"]] == layout["stages"]
    assert (shown["context"], shown["mtp"]) == (layout["context"], layout["mtp"])


@pytest.mark.engine
@pytest.mark.long
def test_a_dry_run_claims_both_replicas(doubled):
    replicas = json.loads(run("dry-run", doubled, *PUBLISHED, "--replicas", 2, "--json"))["replicas"]
    assert [{stage["host"] for stage in each["stages"]} for each in replicas] == [{"bw", "cmp"}, {"bw2", "cmp2"}]


def test_too_many_replicas_are_refused_with_the_number_that_fits(doubled):
    with pytest.raises(UserError, match=r"holds 2 replica\(s\), not 3"):
        run("plan", doubled, *PUBLISHED, "--replicas", 3)


def test_configs_stores_the_owners_choices_and_quotes_its_next_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--model", "glm-5.3", "--tp", 2, "--mtp", 0, "--optimize", "prefill", "--kernels", "auto"]
    said = run("configs", RIGS / "cmp8.yaml", *flags, "--out=-my rig's $files", "--", "--max-num-batched-tokens", "4K")
    assert [shlex.split(line) for line in said.splitlines()[-2:]] == [
        ["ray", "up", "./-my rig's $files/cluster.yaml"],
        ["RAY_AUTH_MODE=token", "serve", "deploy", "./-my rig's $files/glm53.yaml"],
    ]
    args = stored(tmp_path / "-my rig's $files")
    assert (args["chosen"], args["optimize"], args["layout"]["max_batched_tokens"]) == (["mtp", "tp"], "prefill", 4096)
