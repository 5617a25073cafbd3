"""Test the check that runs a host's all-reduces and hops for real: over gloo on the CPU, and over NCCL on a card."""

import os

import pytest
import torch

from rigserve.cluster.checks.self_checks import SelfCheck
from rigserve.cluster.host.this_host import visible_host
from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.plan import Assignment, Layout, Plan, Stage, StagePlacement

pytestmark = [pytest.mark.engine, pytest.mark.long]

FAULTY = """
import time
import wrapt

def spoil(original, group, args, kwargs):
    result = original(*args, **kwargs)
    if group.rank == 1:
        {fault}
    return result

def install(module):
    wrapt.wrap_function_wrapper(module, "GroupCoordinator.all_reduce", spoil)

wrapt.register_post_import_hook(install, "vllm.distributed.parallel_state")
"""
"""As a `sitecustomize.py`, this gives the second card a fault."""


def run(stages, uuid=None, env=None, **arguments):
    """Run the check on stages of two cards each, from GPU 4 on."""
    placements = [
        StagePlacement(host="a", gpus=(4 + 2 * n, 5 + 2 * n), uuids=[uuid] * 2 * bool(uuid), link="PIX")
        for n in range(stages)
    ]
    layout = Layout(tp=2, stages=[Stage(gpu="any", layers=1)] * stages, context=1)
    settings = HostSettings(address="127.0.0.1", interface="lo", model_path="", memory_utilization=1)
    launch = Launch(
        plan=Plan(layout=layout, assignment=Assignment(placements=placements)),
        host_settings={"a": settings},
        on_cpu=not uuid,
    )
    check = SelfCheck("collectives", {4: uuid} if uuid else {}, {"launch": launch.model_dump(mode="json"), **arguments})
    (finding,) = check.run(env or {})
    return finding.level, finding.message


def test_sound_links_pass():
    assert run(2) == ("ok", "the all-reduces and hops of 4 cards give exact results")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
def test_sound_links_pass_over_nccl():
    assert run(2, visible_host().uuids[0]) == ("ok", "the all-reduces and hops of 4 cards give exact results")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("result[-1] += 1", ["on GPU 5, the all-reduce gave 1 wrong values", "p2p: false"]),
        (
            "time.sleep(600)",
            ["GPU 5, the all-reduce did not end within 30 s", "p2p: false", "100% until they are reset"],
        ),
    ],
    ids=["corrupt", "hung"],
)
def test_a_faulty_link_is_named_with_its_remedy(tmp_path, fault, words):
    (tmp_path / "sitecustomize.py").write_text(FAULTY.format(fault=fault))
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    level, message = run(1, env={"PYTHONPATH": path}, step_s=30)
    assert (level, [each for each in words if each not in message]) == ("fail", []), message
