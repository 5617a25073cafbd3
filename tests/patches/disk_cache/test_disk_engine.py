"""A prefix comes back from disk on the real CPU engine, and never for another checkpoint or layout."""

import os
import random
import shutil

import pytest

from rigserve.bench.cpu_engine import CpuEngine
from rigserve.placement.launch.settings import DISK_CACHE_VARIABLE
from rigserve.placement.plan import Layout, Stage
from tests import engine_calls as calls
from tests.oracle import Oracle

pytestmark = pytest.mark.engine

PROMPT = random.Random(0).choices(range(256), k=400)
HIT = 384


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv(DISK_CACHE_VARIABLE, str(tmp_path / "disk"))
    return tmp_path / "disk"


@pytest.fixture(scope="module")
def expected(tiny_glm):
    return Oracle(tiny_glm).greedy(PROMPT, 12)


def start(model, split=(3, 5), tp=1, **features):
    stages = [Stage(gpu="cpu", layers=layers, kernels="portable") for layers in split]
    sizes = {"context": 512, "max_batched_tokens": 96, "disk_cache_bytes": 10**8}
    return CpuEngine(model, Layout(tp=tp, stages=stages, mtp=2, pipespec=True, **sizes, **features))


def ask(engine, prompt=PROMPT):
    """Return the answer, and the tokens that the engine set out to load."""
    engine.run(calls.empty_prefix_cache)
    before = engine.run(calls.metric, "vllm:external_prefix_cache_hits")
    (answer,) = engine.run(calls.generate, (prompt, {"max_tokens": 12, "ignore_eos": True}, 0))
    engine.run(calls.finish_transfers)
    return answer, engine.run(calls.metric, "vllm:external_prefix_cache_hits") - before


def test_a_prefix_outlasts_the_engine_and_a_host_cache_and_damage_costs_a_prefill(tiny_glm, disk, expected):
    with start(tiny_glm) as engine:
        assert [ask(engine), ask(engine)] == [(expected, 0), (expected, HIT)]
    with start(tiny_glm, host_cache_tokens=128) as engine:
        assert [ask(engine), ask(engine)] == [(expected, HIT)] * 2  # The second time, the host cache has its start.
        with max(disk.glob("*.pages")).open("r+b") as file:
            file.write(bytes(os.fstat(file.fileno()).st_size))
        assert ask(engine)[0] == expected
        assert ask(engine) == (expected, HIT)


@pytest.mark.long
def test_another_checkpoint_or_layout_finds_nothing_and_an_unusable_folder_costs_only_the_cache(
    tiny_glm, tmp_path, disk, expected
):
    model = shutil.copytree(tiny_glm, tmp_path / "model")
    with start(model) as engine:
        ask(engine)
    os.utime(next(model.glob("*.safetensors")))
    with start(model) as engine:
        assert ask(engine) == (expected, 0)
    with start(model, split=(8,), tp=2, dcp=2) as engine:
        assert [ask(engine), ask(engine)] == [(expected, 0), (expected, HIT)]
    (disk / "local-1.index").unlink()
    (disk / "local-1.index").mkdir()
    with start(model) as engine:
        assert [ask(engine), ask(engine)] == [(expected, 0)] * 2
