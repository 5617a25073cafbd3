"""Starts one router with real engines for all the tests in this folder."""

import sys
from pathlib import Path

import pytest
import yaml


@pytest.fixture(scope="package")
def deployed(tmp_path_factory):
    # These import torch and both SDKs, which the unit tests in the sub-folders should not wait for.
    from tests.fake_nvml import IN_RAYS_WORKERS
    from tests.serve_apps.router.deployed import KEYS, TWINS, Site
    from tests.serve_apps.router.parrot import write_parrot
    from tests.servers import Server, wait_for

    folder = tmp_path_factory.mktemp("router")
    (keys := folder / "keys.yaml").write_text(yaml.safe_dump({"keys": KEYS}))
    (folder / "sitecustomize.py").write_text(IN_RAYS_WORKERS)
    env = {"PYTHONPATH": f"{folder}:{Path(__file__).parents[3]}", "CUDA_VISIBLE_DEVICES": ""}
    program = (sys.executable, "-m", "tests.serve_apps.router.deployed")
    with Server(write_parrot(folder / "parrot"), keys, program=program, **env) as server:
        site = Site(server, keys)
        wait_for(lambda: len(site.status(TWINS)["replicas"]) == 2 and site.status()["replicas"], 30, "every replica")
        yield site


@pytest.fixture
def site(deployed):
    """Return the running router once it is idle."""
    deployed.await_load(0, 0, 0)
    return deployed
