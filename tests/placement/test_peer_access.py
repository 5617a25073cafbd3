"""Follows a host's `p2p` from its rig file to the plan and to each rank's environment."""

import json

import pytest

from rigserve.cluster.host.node import Node
from rigserve.common.errors import UserError
from rigserve.placement import planner
from rigserve.placement.cost.deployed import Deployed
from rigserve.placement.hardware.assign import assign
from rigserve.placement.hardware.rig import Rig, dump_rig, load_rig
from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.options import PlanOptions
from tests.placement.examples import LLAMA, LLAMA_CONFIG

NVLINK = (
    "hosts:\n  - name: a\n    gpu: a100\n    topology: |2\n        GPU0 GPU1\n      GPU0 X NV12\n      GPU1 NV12 X\n"
)


@pytest.fixture
def rig_with(tmp_path):
    """Return a function that gives the rig as a replica sees it, after `configs` and `node start` have carried it."""

    def carried(line):
        (path := tmp_path / "rig.yaml").write_text(f"{NVLINK}    {line}\n")
        path.write_text(dump_rig(load_rig(path)))
        record = Node(host=load_rig(path).hosts[0], on_cpu=False).model_dump_json()
        return Rig(hosts=(Node.model_validate_json(record).host,))

    return carried


def planned(rig, **options):
    return planner.plan(rig, LLAMA, PlanOptions(tp=2, **options))


@pytest.mark.parametrize(("line", "on"), [("", True), ("p2p: true", True), ("p2p: false", False)])
def test_only_an_explicit_false_turns_nvlink_off(rig_with, line, on):
    plan = planned(rig := rig_with(line)).plan
    launch = Launch(plan=plan, host_settings={"a": HostSettings.of(rig.hosts[0], "m")}, on_cpu=False)
    assert plan.layout.stages[0].all_reduce == ("custom" if on else "nccl")
    for env in map(Launch.model_validate(launch.model_dump(mode="json")).rank_env, (0, 1)):
        assert (env["NCCL_P2P_DISABLE"], "NCCL_P2P_LEVEL" in env) == (str(int(not on)), on)
        assert env.get("NCCL_NVLS_ENABLE") == env.get("VLLM_ALLREDUCE_USE_SYMM_MEM") == (None if on else "0")


def test_without_peer_access_nvlink_is_predicted_to_be_no_faster_than_pcie(rig_with):
    off = rig_with("p2p: false")
    pcie = Rig(hosts=(off.hosts[0].model_copy(update={"topology": off.hosts[0].topology.uniform(2)}),))
    assert planned(off).predicted == planned(pcie).predicted != planned(rig_with("")).predicted


def test_the_custom_all_reduce_is_refused_without_peer_access(rig_with):
    with pytest.raises(UserError, match="a does without peer access"):
        planned(rig_with("p2p: false"), all_reduce="custom")
    with pytest.raises(UserError, match="no `p2p: false`"):
        assign(planned(rig_with("")).plan.layout, rig_with("p2p: false").hosts)


def test_a_validation_run_of_version_1_meant_silence_by_false(rig_with):
    off = rig_with("p2p: false")
    stored = json.loads(Deployed.of(planned(rig_with("")).plan, off, LLAMA_CONFIG, 1).model_dump_json())
    assert Deployed.model_validate(stored).rig.hosts[0].p2p is False
    del stored["version"]
    assert Deployed.model_validate(stored).pipeline().stage_configs[0].peer_access
