import sys
from pathlib import Path

import pytest
import yaml

from tests.router.deployed import KEYS, TWINS, Site
from tests.router.parrot import write_parrot
from tests.servers import Server, wait_for

FAKE_CARDS = """
import sys

if any("default_worker" in word for word in sys.orig_argv):
    from pytest import MonkeyPatch
    from tests.fake_nvml import FakeGpu, install

    install(MonkeyPatch(), [FakeGpu(bus, celsius=88) for bus in range(3)])
"""


@pytest.fixture(scope="package")
def deployed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    (keys := folder / "keys.yaml").write_text(yaml.safe_dump({"keys": KEYS}))
    (folder / "sitecustomize.py").write_text(FAKE_CARDS)
    env = {"PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}", "CUDA_VISIBLE_DEVICES": ""}
    program = (sys.executable, "-m", "tests.router.deployed")
    with Server(write_parrot(folder / "parrot"), keys, program=program, **env) as server:
        site = Site(server, keys)
        wait_for(lambda: len(site.status(TWINS)["replicas"]) == 2 and site.status()["replicas"], 30, "every replica")
        yield site


@pytest.fixture
def site(deployed):
    deployed.await_load(0, 0, 0)
    return deployed
