import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

from rigserve.cluster.runtime.local import use_loopback
from rigserve.common.imports import without_gc

use_loopback()
# A shell starts a background job with Ctrl-C ignored, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# Triton reads this when it is imported. With a card, the kernel tests run on the card.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off what torch, vLLM and Ray import, or its passes take a quarter of the time."""
    with without_gc():
        return (yield)


def pytest_collection_modifyitems(items):
    """Start the tests that only wait early, while the other worker still has tests to use the cores for."""
    items.sort(key=lambda item: not item.get_closest_marker("waits"))


@pytest.fixture(scope="session", autouse=True)
def own_state(tmp_path_factory):
    """Or a test's fake cards would be quarantined in the user's home folder."""
    os.environ["RIGSERVE_STATE_DIR"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def tiny_glm(tmp_path_factory):
    from rigserve.checkpoint.sample.model import write_sample

    folder = tmp_path_factory.mktemp("models") / "tiny-glm"
    write_sample(folder, layers=8, real_attention=False, seed=0)
    return folder
