"""Test that `checkpoint verify` passes good checkpoints and names each kind of fault."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rigserve.checkpoint.manifest import Manifest
from rigserve.checkpoint.sample.nvfp4 import quantise_experts
from rigserve.placement.models.identity import Identity
from tests.checkpoint.by_hand import as_hybrid, checkpoint, edit, edit_json, load, store, unpacked

EXPERT = "model.layers.2.mlp.experts.3.up_proj"
DENSE = "model.layers.3.self_attn.o_proj"
MANIFEST = "rigserve-manifest.json"


def group(packing, kind, bits, strategy, size, *targets):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "group_size": size, "symmetric": True}
    return {"format": packing, "targets": [f"re:.*{target}$" for target in targets], "weights": weights}


def configure(folder, **first):
    groups = first | {
        "group_0": group("nvfp4-pack-quantized", "float", 4, "tensor_group", 16, r"experts\.\d+\.\w+"),
        "group_1": group("pack-quantized", "int", 8, "group", 128, r"self_attn\.\w+", r"(mlp|_experts)\.\w+_proj"),
    }
    block = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    edit_json(folder / "config.json", quantization_config=block | {"ignore": ["lm_head", r"re:model\.layers\.4\..*"]})


@pytest.fixture
def by_recipe(source, tmp_path):
    """Return a hybrid as another program would make it, with no manifest and a differently written config."""
    folder = shutil.copytree(source, tmp_path / "by-recipe")
    store(folder, as_hybrid(load(source), layers=4))
    configure(folder)
    return folder


def verdict(*args):
    done = checkpoint("verify", *args, "--json")
    report = json.loads(done.out)
    assert done.status == (0 if report["ok"] else 2)
    return report


def test_sound_checkpoints_of_every_kind(source, hybrid, by_recipe, tiny_glm):
    assert "14 files match the manifest" in checkpoint("verify", hybrid).out
    for folder in (source, by_recipe, tiny_glm):
        done = checkpoint("verify", folder)
        assert (done.status, "there is no manifest" in done.out) == (0, True), done.err
    assert verdict(by_recipe, "--source", source)["ok"]


def test_each_tensors_error_is_reported(source, hybrid, tmp_path):
    errors = verdict(hybrid, "--source", source)["errors"]
    exact, rounded = load(source), load(unpacked(hybrid, tmp_path / "plain"))
    assert set(errors) == set(exact)
    for name, found in errors.items():
        weight = exact[name].float()
        expected = (rounded[name] - weight).norm() / weight.norm() if found["kind"] == "int8" else 0
        assert found["relative_error"] == pytest.approx(float(expected), rel=1e-3)
    assert 0.005 < errors[f"{DENSE}.weight"]["relative_error"] < 0.008
    assert f"%  int8   {DENSE}.weight\n" in checkpoint("verify", hybrid, "--source", source).out


@pytest.fixture(scope="module")
def scratch(hybrid, tmp_path_factory):
    return shutil.copytree(hybrid, tmp_path_factory.mktemp("scratch") / "hybrid")


@settings(max_examples=15)
@given(st.data())
def test_any_flipped_bit_is_found(scratch, data):
    path = data.draw(st.sampled_from(sorted(set(scratch.iterdir()) - {scratch / MANIFEST})))
    sound = path.read_bytes()
    changed = bytearray(sound)
    changed[data.draw(st.integers(0, len(sound) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(changed)
    done = checkpoint("verify", scratch)
    path.write_bytes(sound)
    assert done.status == 2
    assert path.name in done.out + done.err


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


def nudged(tensor):
    data = tensor.clone().reshape(-1).view(torch.uint8)
    data[-1] ^= 4
    return data.view(tensor.dtype).view(tensor.shape)


@pytest.mark.parametrize(
    ("tensor", "change", "message"),
    [
        (f"{EXPERT}.weight_global_scale", lambda _: None, "is missing"),
        ("model.layers.4.enorm.weight", lambda _: None, "is missing"),
        ("model.layers.3.self_attn.indexer.wk.weight", lambda _: None, "is missing"),
        (f"{DENSE}.weight_packed", lambda tensor: tensor[1:], "has the shape [127, 64]"),
        (f"{DENSE}.weight_shape", lambda tensor: tensor + 1, "says [129, 257]"),
        (f"{EXPERT}.weight_scale", lambda tensor: tensor.bfloat16(), "is BF16"),
        (f"{DENSE}.weight_scale", filled(torch.inf), "holds a scale that is not finite"),
        (f"{EXPERT}.weight_scale", filled(torch.nan), "holds a scale that is not finite"),
        (f"{EXPERT}.input_global_scale", filled(torch.inf), "holds a scale that is not finite"),
        (f"{EXPERT}.weight_global_scale", filled(0.0), "holds a scale that is not above zero"),
    ],
)
def test_faults_that_need_no_manifest(by_recipe, tensor, change, message):
    edit(by_recipe, tensor, change)
    (fault,) = verdict(by_recipe)["faults"]
    assert f"{tensor} {message}" in fault


def test_faults_that_only_the_source_shows(source, by_recipe):
    tensors = load(by_recipe)
    changed = [f"{DENSE}.weight_packed", f"{EXPERT}.weight_packed", f"{EXPERT}.weight_global_scale", "lm_head.weight"]
    store(by_recipe, tensors | {name: nudged(tensors[name]) for name in changed})
    assert verdict(by_recipe)["ok"]
    named = {fault.split()[0] for fault in verdict(by_recipe, "--source", source)["faults"]}
    assert named == {f"{DENSE}.weight", f"{EXPERT}.weight", f"{EXPERT}.weight_scale_2", "lm_head.weight"}


def test_a_variant_with_some_attention_in_nvfp4(source, by_recipe):
    as_expert = quantise_experts({f"{EXPERT[:-7]}down_proj.weight": load(source)[f"{DENSE}.weight"]}, layers=4)
    packed = {f"{DENSE}.{name.rpartition('.')[2]}": each for name, each in as_hybrid(as_expert, layers=4).items()}
    store(by_recipe, {name: each for name, each in load(by_recipe).items() if DENSE not in name} | packed)
    assert "should be INT8" in verdict(by_recipe)["faults"][0]
    configure(by_recipe, group_2=group("nvfp4-pack-quantized", "float", 4, "tensor_group", 16, DENSE))
    report = verdict(by_recipe, "--source", source)
    assert report["ok"]
    assert 0.08 < report["errors"][f"{DENSE}.weight"]["relative_error"] < 0.11


def test_every_missing_or_short_file_is_listed(own_hybrid):
    first, second = sorted(own_hybrid.glob("*.safetensors"))[:2]
    first.unlink()
    second.write_bytes(second.read_bytes()[:-9])
    (own_hybrid / "tokenizer.json").unlink()
    faults = "\n".join(verdict(own_hybrid)["faults"])
    for fault in (f"{first} is missing", f"{second} is truncated", "tokenizer.json is missing"):
        assert faults.count(fault) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "upgrade rigserve"),
        ({"files": {"../secret": {"bytes": 1, "blake3": "0" * 64}}}, "'../secret' is not a file in that folder"),
        ({"files": {}}, "is damaged at files"),
    ],
)
def test_bad_manifests(own_hybrid, changes, message):
    edit_json(own_hybrid / MANIFEST, **changes)
    done = checkpoint("verify", own_hybrid)
    assert (done.status, message in done.err) == (2, True)


def test_the_folders_in_the_wrong_order(source, hybrid):
    assert "give the converted folder first" in checkpoint("verify", source, "--source", hybrid).err


def test_a_checkpoint_that_the_first_release_wrote(tmp_path):
    with tarfile.open(Path(__file__).parent / "stored/hybrid-v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    report = verdict(tmp_path / "hybrid", "--source", tmp_path / "source")
    assert (report["ok"], report["hashed_files"]) == (True, 3)
    planned = Identity.model_validate_json((Path(__file__).parent / "stored/identity-v1.json").read_text())
    assert Identity.of_folder(tmp_path / "hybrid") == planned
    assert "is complete" in checkpoint("convert", tmp_path / "source", tmp_path / "hybrid").out
    for name in Manifest.load(tmp_path / "hybrid").files:
        (tmp_path / "hybrid" / name).unlink()
    assert "Making 3 of 3" in checkpoint("convert", tmp_path / "source", tmp_path / "hybrid").err
    assert verdict(tmp_path / "hybrid")["ok"]
