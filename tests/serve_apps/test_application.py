"""Asks Serve's own code which replicas a changed config restarts."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import yaml
from ray.serve._private.build_app import build_app
from ray.serve._private.deploy_utils import deploy_args_to_deployment_info, get_deploy_args
from ray.serve._private.version import DeploymentVersion

from rigserve.app import build

STORED = Path(__file__).parents[1] / "rigserve/stored/serve-v1.yaml"
ARGS = yaml.safe_load(STORED.read_text())["applications"][0]["args"]
SECOND = {"served_name": "second", "model": "/m", "layout": ARGS["layout"]}


def versions(args):
    found = {}
    for each in build_app(build(args), name="rigserve").deployments:
        sent = get_deploy_args(each.name, each._replica_config, False, False, each._deployment_config, str(args))
        info = deploy_args_to_deployment_info(**sent, app_name="rigserve")
        found[each.name] = DeploymentVersion(
            info.version, info.deployment_config, info.replica_config.ray_actor_options
        )
    return found


@pytest.mark.parametrize(
    ("change", "restarted", "updated"),
    [
        ({"router": {"port": 9000, "max_queued": 3}}, set(), {"Router"}),
        ({"aliases": ["claude-*"], "reasoning_effort": "low"}, set(), {"Router"}),
        ({"replicas": {"min": 1, "max": 5, "upscale_delay_s": 7}}, set(), {"Engine"}),
        ({"vllm_args": ["--seed=1"]}, {"Engine"}, set()),
        ({"more_models": [SECOND | {"model": "/n"}]}, {"Engine2"}, set()),
        ({"more_models": []}, set(), {"Router"}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_change_restarts_only_the_engine_whose_own_settings_it_is_in(monkeypatch, change, restarted, updated):
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_job_id=lambda: "01"))
    args = ARGS | {"more_models": [SECOND]}
    old, new = versions(args), versions(args | change)
    assert {name for name in new if old[name].requires_actor_restart(new[name])} == restarted
    assert {name for name in new if old[name].requires_actor_reconfigure(new[name])} == updated
