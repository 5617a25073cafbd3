"""Tests the layout that a replica takes after a card has died. The planner is real, and Ray's tasks run in place."""

import json

import pytest

from rigserve.cluster.host.node import RECORD_VARIABLE, Node
from rigserve.placement.hardware.assign import assign
from rigserve.placement.models.presets import GLM_5
from rigserve.placement.models.shards import INDEX
from rigserve.placement.plan import Layout, Stage
from rigserve.serve_apps.protocol.service import Model
from rigserve.serve_apps.replica import replanning
from rigserve.serve_apps.replica.replanning import replan
from tests.placement.examples import wired

CONFIG = GLM_5 | {"num_hidden_layers": 4, "n_routed_experts": 48, "first_k_dense_replace": 1}
SMALL, LARGE = 14, 64
"""These are card sizes in GiB. The model needs two small cards or one large card."""


def node(name, gpus, gib=SMALL, barred=()):
    card = {"name": "cmp-170hx", "memory_mib": gib << 10}
    return Node(host=wired(name, ["a0"] * gpus, card), on_cpu=False, barred=barred)


@pytest.fixture
def silent(monkeypatch):
    """Return the set of hosts that do not answer Ray, which a test may add to."""
    names = set()

    def ask_each(question, asked):
        return {name: question(*args) for name, (_, *args) in asked.items() if name not in names}

    monkeypatch.setattr(replanning, "ask_each", ask_each)
    return names


@pytest.fixture
def model(tmp_path, monkeypatch, silent):
    """Return a function that builds the settings of a model whose old layout had three stages."""
    monkeypatch.setenv(RECORD_VARIABLE, node("head", 1).model_dump_json())
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "weights.bin").touch()

    def settings(model_paths=None, kv_cache="bf16", **changes):
        stages = [Stage(gpu="cmp-170hx", layers=n, kernels="portable", kv_cache=kv_cache) for n in (2, 1, 1)]
        layout = Layout(**{"tp": 1, "stages": stages, "context": 4096} | changes)
        return Model(served_name="m", model=str(tmp_path), model_paths=model_paths or {}, layout=layout)

    return settings


def hosts_of(layout):
    return {stage.host for stage in layout.stages}


def test_the_new_layout_fits_the_usable_cards_and_keeps_the_old_limits(model):
    nodes = [node("a", 3, barred={0}), node("dead", 1, barred={0})]
    layout = replan(model(max_seqs=3, host_cache_tokens=8192), nodes)
    assert (layout.ranks, hosts_of(layout), sum(layout.split)) == (2, {"a"}, 4)
    assert (layout.context, layout.max_seqs, layout.host_cache_tokens) == (4096, 3, 8192)
    assign(layout, [nodes[0].host], {"a": [1, 2]})


def test_the_context_shrinks_only_if_it_no_longer_fits(model):
    settings = model(context=1 << 20)
    assert replan(settings, [node("a", 1, LARGE)]).context == 1 << 20
    assert 0 < replan(settings, [node("a", 1, 20)]).context < 1 << 20


def test_there_is_no_layout_if_the_weights_no_longer_fit(model):
    assert replan(model(), [node("a", 2, barred={0})]) is None
    assert replan(model(), [node("a", 1, LARGE, barred={0})]) is None


def test_an_nvfp4_cache_and_a_quantised_drafter_are_kept(model):
    layout = replan(model(kv_cache="nvfp4", mtp=2, draft_weights="int8"), [node("a", 1, LARGE)])
    assert ({stage.kv_cache for stage in layout.stages}, layout.draft_weights) == ({"nvfp4"}, "int8")


def test_context_parallelism_and_a_quantised_drafter_are_never_brought_in(model):
    nodes = [node("a", 2, 12)]  # These hold the whole context only if they split the KV cache.
    layout = replan(model(context=1 << 20), nodes)
    assert (layout.dcp, layout.draft_weights) == (1, "bf16")
    assert replan(model(context=1 << 20, tp=2, dcp=2), nodes).dcp == 2


@pytest.mark.parametrize("fault", ["lacks a shard", "does not answer"])
def test_a_host_that_cannot_load_its_new_stages_is_left_out(model, silent, tmp_path, fault):
    nodes, paths = [node("a", 1, LARGE), node("b", 2)], {}
    assert hosts_of(replan(model(), nodes)) == {"b"}
    if fault == "lacks a shard":
        (folder := tmp_path / "partial").mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG))
        (folder / INDEX).write_text(json.dumps({"weight_map": {"model.layers.3.weight": "absent.safetensors"}}))
        paths["b"] = str(folder)
    else:
        silent.add("b")
    assert hosts_of(replan(model(paths), nodes)) == {"a"}
    assert replan(model(paths), nodes[1:]) is None


def test_a_model_that_is_not_a_folder_on_this_host_is_not_replanned(model):
    assert replan(model({"head": "owner/model"}), [node("a", 1, LARGE)]) is None
