"""Test what `checkpoint convert` writes, which sources it refuses, and how it resumes."""

import fcntl
import json
import os
import resource
import shutil
import time
import tracemalloc
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rigserve.checkpoint.hybrid import quantise_int8
from rigserve.checkpoint.sample.model import write_sample
from rigserve.patches.weights.packed import dequantize_integers
from tests.checkpoint.by_hand import (
    INDEX,
    as_hybrid,
    checkpoint,
    contents,
    convert_quietly,
    edit,
    edit_json,
    int8,
    load,
    shard_of,
    store,
    unpacked,
)

EXPERT = "model.layers.2.mlp.experts.3.up_proj"
DENSE = "model.layers.3.self_attn.o_proj"
SHARD = "model-00003-of-00008.safetensors"


def as_bytes(tensors):
    return {name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes()) for name, t in tensors.items()}


def test_every_tensor_is_what_the_format_describes(source, hybrid):
    made = load(hybrid)
    assert as_bytes(made) == as_bytes(as_hybrid(load(source), layers=4))
    assert sum(name.endswith("weight_shape") for name in made) == 4 * (5 + 3)
    index = json.loads((hybrid / INDEX).read_text())
    assert set(index["weight_map"]) == set(made)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in made.values())
    assert set(contents(hybrid)) == {*contents(source), "rigserve-manifest.json"}
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert contents(hybrid)[name] == contents(source)[name]


def test_the_nvfp4_sample_is_the_bf16_sample_rounded(source, tmp_path):
    write_sample(tmp_path / "bf16", layers=4, real_attention=False, seed=0)
    exact, rounded = load(tmp_path / "bf16"), load(unpacked(source, tmp_path / "plain"))
    assert set(exact) == set(rounded)
    for name, weight in exact.items():
        error = (rounded[name] - weight).norm() / weight.float().norm()
        assert 0.08 < error < 0.11 if ".experts." in name and ".layers.4." not in name else error == 0


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(-40, 30), st.sampled_from(["BF16", "F32"]), st.booleans())
def test_int8_is_within_a_step_of_any_weight(seed, exponent, dtype, zeros):
    weight = torch.randn(3, 256, generator=torch.Generator().manual_seed(seed)) ** 3 * 2.0**exponent
    weight[0] *= not zeros
    weight = weight.bfloat16() if dtype == "BF16" else weight
    before = weight.clone()
    values, scales = map(torch.from_numpy, quantise_int8(weight.view(torch.uint8).numpy().ravel(), dtype))
    values, scales = values.view(torch.int32).view(3, -1), scales.view(torch.bfloat16).view(3, -1)
    assert torch.equal(weight, before)
    assert torch.equal(values, int8(weight)["weight_packed"])
    assert (
        (dequantize_integers(values, scales) - weight).abs() <= 1.01 * scales.float().repeat_interleave(128, 1)
    ).all()


def test_scales_may_lie_in_other_shards_than_their_weights(own_source, hybrid, tmp_path):
    store(own_source, load(own_source), lambda name: f"part {zlib.crc32(name.encode()) % 5}.safetensors")
    convert_quietly(own_source, tmp_path / "out", threads=3)
    assert as_bytes(load(tmp_path / "out")) == as_bytes(load(hybrid))


def test_a_source_as_the_hub_client_and_modelopt_leave_it(source, own_source, hybrid, tmp_path):
    """The source has symlinks, a byte-order mark, hf_quant_config.json, KV cache scales and an uncalibrated expert."""
    edit(own_source, "model.layers.1.self_attn.k_proj.k_scale", lambda _: torch.tensor(1.0))
    edit(own_source, f"{EXPERT}.input_scale", torch.zeros_like)
    config = json.loads((own_source / "config.json").read_text())
    del config["quantization_config"]
    (own_source / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    (own_source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    (own_source / "LICENSE").write_text("terms")
    (own_source / "old.bin").touch()
    (links := tmp_path / "snapshot").mkdir()
    for path in own_source.iterdir():
        (links / path.name).symlink_to(path)
    before = contents(own_source)
    said = convert_quietly(links, out := tmp_path / "out")
    assert "Left out 1 scales" in said
    assert "Left out 'old.bin'" in said
    assert as_bytes(load(out)) == as_bytes(load(hybrid) | {f"{EXPERT}.input_global_scale": torch.tensor(1.0)})
    assert set(contents(out)) == {*contents(hybrid), "LICENSE"}
    assert contents(out)["config.json"] == contents(hybrid)["config.json"]
    assert contents(own_source) == before


def test_one_file_with_no_index_and_no_mtp_layer(own_source, tmp_path):
    tensors = {name: tensor for name, tensor in load(own_source).items() if ".layers.4." not in name}
    store(own_source, tensors, lambda name: "model.safetensors")
    (own_source / INDEX).unlink()
    assert "no MTP layer" in convert_quietly(own_source, out := tmp_path / "out")
    assert as_bytes(load(out)) == as_bytes(as_hybrid(tensors, layers=4))
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == 0


def truncate(path):
    os.truncate(path, path.stat().st_size - 1)


def name_shard(name):
    return lambda folder: edit_json(folder / INDEX, weight_map={"lm_head.weight": name})


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


BAD_SOURCES = {
    f"{SHARD} is truncated": lambda folder: truncate(folder / SHARD),
    f"{SHARD} is missing": lambda folder: (folder / SHARD).unlink(),
    "Git LFS pointer": lambda folder: (folder / SHARD).write_text("version https://git-lfs.github.com/spec/v1"),
    "which the index lists": lambda folder: shutil.copy(shard_of(folder, "lm_head.weight"), folder / SHARD),
    "has only 7 of 8 shards": lambda folder: [(folder / name).unlink() for name in (INDEX, SHARD)],
    "config.json: No such file": lambda folder: (folder / "config.json").unlink(),
    "'../up.safetensors', which is not": name_shard("../up.safetensors"),
    "'/etc/x.safetensors', which is not": name_shard("/etc/x.safetensors"),
    "'config.json', which is not": name_shard("config.json"),
    "has no weight_map": name_shard(["a"]),
    "in the 'fp8' format": configure(quantization_config={"quant_method": "fp8"}),
    "in the 'compressed-tensors' format": configure(quantization_config={"quant_method": "compressed-tensors"}),
    "is not quantised": configure(quantization_config=None),
    "'llama' model": configure(model_type="llama"),
    "has the shape [128], and the config gives [256]": configure(hidden_size=256),
    "more than the limit": configure(n_routed_experts=10**6),
    f"{EXPERT}.weight_scale_2 is missing": lambda folder: edit(folder, f"{EXPERT}.weight_scale_2", lambda _: None),
    f"{DENSE}.weight is F8_E4M3": lambda folder: edit(folder, f"{DENSE}.weight", lambda t: t.to(torch.float8_e4m3fn)),
    "pre_quant_scale' is not part": lambda folder: edit(folder, f"{EXPERT}.pre_quant_scale", lambda _: torch.ones(128)),
}


@pytest.mark.parametrize("message", BAD_SOURCES)
def test_a_bad_source_is_named_before_anything_is_written(own_source, tmp_path, message):
    BAD_SOURCES[message](own_source)
    done = checkpoint("convert", own_source, tmp_path / "out")
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert message in done.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("tensor", [f"{DENSE}.weight", f"{EXPERT}.weight_scale", f"{EXPERT}.weight_scale_2"])
def test_a_nan_stops_it_and_a_mended_source_resumes(source, own_source, hybrid, tmp_path, tensor):
    edit(own_source, tensor, lambda t: torch.full(t.shape, torch.nan).to(t.dtype))
    done = checkpoint("convert", own_source, out := tmp_path / "out", "--threads", 1)
    assert done.status == 2
    assert f"{tensor} holds a" in done.err
    assert [path.name for path in out.iterdir()] == [".rigserve-converting"]
    shutil.copy(shard_of(source, tensor), own_source)
    assert "Resuming" in convert_quietly(own_source, out)
    assert as_bytes(load(out)) == as_bytes(load(hybrid))


def test_it_writes_neither_to_the_source_nor_over_other_files(own_source, own_hybrid, tmp_path):
    (tmp_path / "link").symlink_to(own_source)
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/notes.txt").write_text("mine")
    (tmp_path / "trap").mkdir()
    (tmp_path / "trap/.rigserve-converting").symlink_to(tmp_path / "theirs")
    edit(own_source, f"{DENSE}.weight", lambda weight: weight * 2)
    before = contents(tmp_path)
    for target, message in (
        ("source", "lies in the source"),
        ("link/new/deeper", "lies in the source"),
        ("theirs", "holds 'notes.txt'"),
        ("theirs/notes.txt", "is not a folder"),
        ("theirs/notes.txt/below", "Not a directory"),
        ("trap", "holds a link"),
        (".", "is not empty"),
        ("hybrid", "of another checkpoint"),
    ):
        done = checkpoint("convert", own_source, tmp_path / target)
        assert (done.status, message in done.err) == (2, True), done.err
    assert contents(tmp_path) == before


def test_a_whole_conversion_is_left_alone(source, own_hybrid):
    times = {path: path.stat().st_mtime_ns for path in own_hybrid.iterdir()}
    assert "is complete" in checkpoint("convert", source, own_hybrid).out
    assert {path: path.stat().st_mtime_ns for path in own_hybrid.iterdir()} == times


def test_two_conversions_cannot_share_a_folder(source, tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert "another conversion is writing" in checkpoint("convert", source, tmp_path).err
    os.close(descriptor)


@pytest.fixture
def stopped(source, hybrid, tmp_path):
    """Return a conversion that stopped because its largest shard could not be written."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(path.stat().st_size for path in hybrid.iterdir()) - 1, limits[1]))
    try:
        done = checkpoint("convert", source, tmp_path / "out", "--threads", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (done.status, "File too large" in done.err) == (2, True)
    return tmp_path / "out"


def test_a_failed_write_looks_unfinished_and_resumes_around_damage(source, hybrid, stopped):
    assert "unfinished conversion" in checkpoint("verify", stopped).err
    receipts = sorted((stopped / ".rigserve-converting/receipts").iterdir())
    truncate(receipts[0])
    truncate(stopped / ".rigserve-converting/files" / receipts[1].name)
    assert f"Resuming: {len(receipts) - 2} of 8 shards are done" in convert_quietly(source, stopped)
    assert contents(stopped) == contents(hybrid)


def test_a_finished_shard_that_has_rotted_is_not_resumed_from(source, hybrid, stopped):
    shard = stopped / ".rigserve-converting/files" / min((stopped / ".rigserve-converting/receipts").iterdir()).name
    was = shard.stat()
    shard.write_bytes(bytes(was.st_size))
    os.utime(shard, ns=(was.st_atime_ns, was.st_mtime_ns))
    convert_quietly(source, stopped)
    assert contents(stopped) == contents(hybrid)


def test_an_unfinished_conversion_is_not_given_to_another_source(own_source, stopped):
    edit(own_source, f"{DENSE}.weight", lambda weight: weight * 2)
    before = contents(stopped)
    assert "unfinished conversion of another checkpoint" in checkpoint("convert", own_source, stopped).err
    assert contents(stopped) == before


def test_an_interruption_while_publishing_is_resumed(source, hybrid, own_hybrid):
    (waiting := own_hybrid / ".rigserve-converting/files").mkdir(parents=True)
    for name in ("config.json", SHARD, "tokenizer.json"):
        (own_hybrid / name).rename(waiting / name)
    (own_hybrid / "config.json").write_text("mine")
    assert "is not this conversion's" in checkpoint("convert", source, own_hybrid).err
    assert (own_hybrid / "config.json").read_text() == "mine"
    (own_hybrid / "config.json").unlink()
    truncate(waiting / "config.json")
    (own_hybrid / INDEX).unlink()
    convert_quietly(source, own_hybrid)
    assert contents(own_hybrid) == contents(hybrid)


def test_the_cap_holds_across_threads_and_the_time_left_is_shown(source, tmp_path):
    began = time.monotonic()
    done = checkpoint("convert", source, tmp_path / "out", "--threads", 4, "--read-mb-s", 6)
    assert time.monotonic() - began > sum(tensor.nbytes for tensor in load(source).values()) / 6e6 - 0.1
    assert " left" in done.err


@pytest.mark.parametrize("rate", ["0", "-5", "nan", "inf"])
def test_an_invalid_read_rate_is_refused(source, tmp_path, rate):
    assert "--read-mb-s takes" in checkpoint("convert", source, tmp_path / "out", "--read-mb-s", rate).err


def test_no_tensor_is_held_whole(own_source, tmp_path):
    vocabulary = 100_000
    tensors = load(own_source)
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        tensors[name] = torch.zeros(vocabulary, 128, dtype=torch.bfloat16)
    store(own_source, tensors)
    edit_json(own_source / "config.json", vocab_size=vocabulary)
    (own_source / INDEX).unlink()  # Python would reserve, but never touch, as much memory as an index may take.
    tracemalloc.start()  # It sees NumPy's arrays, into which every read goes.
    convert_quietly(own_source, tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 << 20 < peak < tensors["lm_head.weight"].nbytes / 2
