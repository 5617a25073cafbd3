"""Tests the layout that a replica takes after a card has died. The planner is real, and Ray's tasks run in place."""

import json

import pytest

from rigserve.cluster.host.node import RECORD_VARIABLE, Node
from rigserve.placement.hardware.assign import assign
from rigserve.placement.models.families.glm5 import GLM_5
from rigserve.placement.models.shards import INDEX
from rigserve.placement.plan import Layout, Stage
from rigserve.placement.replanner import changes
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

    def settings(model_paths=None, kv_cache="bf16", **fields):
        stages = [Stage(gpu="cmp-170hx", layers=n, kernels="portable", kv_cache=kv_cache) for n in (2, 1, 1)]
        layout = Layout(**{"tp": 1, "stages": stages, "context": 4096} | fields)
        return Model(served_name="m", model=str(tmp_path), model_paths=model_paths or {}, layout=layout)

    return settings


def hosts_of(layout):
    return {stage.host for stage in layout.stages}


def test_the_new_layout_fits_the_usable_cards_and_keeps_the_old_limits(model):
    nodes = [node("a", 3, barred={0}), node("dead", 1, barred={0})]
    layout = replan(model(max_seqs=3, host_cache_tokens=8192, disk_cache_bytes=10**9), nodes)
    assert (layout.ranks, hosts_of(layout), sum(layout.split)) == (2, {"a"}, 4)
    assert (layout.context, layout.max_seqs, layout.host_cache_tokens) == (4096, 3, 8192)
    assert layout.disk_cache_bytes == 10**9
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
    nodes, paths = [node("b", 1, LARGE), node("a", 2)], {}
    assert hosts_of(replan(model(), nodes)) == {"b"}
    if fault == "lacks a shard":
        (folder := tmp_path / "partial").mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG))
        (folder / INDEX).write_text(json.dumps({"weight_map": {"model.layers.3.weight": "absent.safetensors"}}))
        paths["b"] = str(folder)
    else:
        silent.add("b")
    assert hosts_of(replan(model(paths), nodes)) == {"a"}
    assert replan(model(paths), nodes[:1]) is None


@pytest.mark.parametrize("drafts", [0, 1])
def test_a_config_that_holds_only_a_layout_keeps_every_setting_that_fits(model, drafts):
    settings = model(kv_cache="fp8", mtp=drafts, tp=2, max_batched_tokens=512)
    layout = replan(settings, [node("a", 5, LARGE, barred={0})])
    assert layout.model_dump(exclude={"stages"}) == settings.layout.model_dump(exclude={"stages"})
    assert {stage.kv_cache for stage in layout.stages} == {"fp8"}
    assert changes(settings.layout, layout).count(" from ") == 1


def test_what_the_owner_chose_gives_way_last_and_each_change_is_named(model):
    settings, nodes = model(context=1 << 20), [node("a", 1, 22)]  # This holds the context only in 8 bits.
    by_layout = replan(settings, nodes)
    assert changes(settings.layout, by_layout) == "It changed kv_cache from bf16 to int8; layers from 2,1,1 to 4."
    by_choice = replan(settings.model_copy(update={"chosen": ("kv_cache",)}), nodes)
    assert (by_choice.stages[0].kv_cache, by_choice.context > 1 << 19) == ("bf16", True)
    assert f"context from 1,048,576 to {by_choice.context:,}" in changes(settings.layout, by_choice)


def test_drafts_are_dropped_only_if_they_do_not_fit(model):
    settings = model(mtp=2, pipespec=True, context_drafts=True).model_copy(update={"chosen": ("mtp", "pipespec")})
    assert replan(settings, [node("a", 1, LARGE)]).context_drafts
    said = changes(settings.layout, replan(settings, [node("a", 1, 20)]))
    assert "mtp from 2 to 0; pipespec from true to false; context_drafts from true to false" in said


def test_a_layout_stays_on_the_hosts_that_it_names_while_they_hold_it(model):
    settings = model()
    stages = tuple(stage.model_copy(update={"host": "a"}) for stage in settings.layout.stages)
    settings = settings.model_copy(update={"layout": settings.layout.model_copy(update={"stages": stages})})
    assert hosts_of(replan(settings, [node("b", 1, LARGE), node("a", 2)])) == {"a"}
    assert hosts_of(replan(settings, [node("b", 1, LARGE), node("a", 1)])) >= {"b"}


def test_a_cache_that_vllms_arguments_fix_limits_the_new_context(model):
    settings = model().model_copy(update={"vllm_args": ("--num-gpu-blocks-override=33",)})
    assert replan(settings, [node("a", 1, LARGE)]).context <= 2048


def test_a_model_that_is_not_a_folder_on_this_host_is_not_replanned(model):
    assert replan(model({"head": "owner/model"}), [node("a", 1, LARGE)]) is None
