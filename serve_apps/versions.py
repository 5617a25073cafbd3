"""Lets a deployment choose its own version. Serve restarts a deployment's replicas only when that changes.

By itself, Serve gives every deployment a hash of all the config's `args`, so a new router setting would reload each
engine. It has no option for this, but it sets the version on the deployment's own config object.
"""

from typing import Any

from ray.serve import Deployment
from ray.serve._private.config import DeploymentConfig


class _FixedVersion(DeploymentConfig):
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "version":
            super().__setattr__(name, value)


def with_version(deployment: Deployment, version: str) -> Deployment:
    deployment._deployment_config = _FixedVersion(**dict(deployment._deployment_config) | {"version": version})
    return deployment
