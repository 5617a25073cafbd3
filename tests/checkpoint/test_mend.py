"""Test that `checkpoint convert` makes the bad files of a finished conversion again, and no others."""

import json
import random
import resource

import pytest

from rigserve.placement.models.headers import read_entries
from rigserve.placement.models.shards import MANIFEST
from tests.checkpoint.by_hand import checkpoint, contents, edit_json, shard_of

SHARD = "model-00003-of-00008.safetensors"


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGE = (flip, lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:9]))


@pytest.mark.parametrize("seed", range(3))
def test_damaged_and_missing_files_are_made_again_and_the_rest_are_not_touched(source, hybrid, own_hybrid, seed):
    dice, inodes = random.Random(seed), {path.name: path.stat().st_ino for path in own_hybrid.iterdir()}
    shards = dice.sample(sorted(own_hybrid.glob("*.safetensors")), seed + 1)
    small = own_hybrid / ("config.json", "tokenizer.json", "model.safetensors.index.json")[seed]
    for damage, shard in zip(DAMAGE, shards, strict=False):
        damage(shard)
    if seed:
        small.unlink()
    assert checkpoint("verify", own_hybrid).status == 2
    done = checkpoint("convert", source, own_hybrid)
    assert ("is complete" in done.out, f"Making {len(shards) + bool(seed)} of" in done.err) == (True, True)
    assert contents(own_hybrid) == contents(hybrid)
    for name in inodes.keys() - {each.name for each in (*shards, small)}:
        assert (own_hybrid / name).stat().st_ino == inodes[name]


def test_a_config_that_the_owner_edited_is_kept_beside_the_new_one(source, hybrid, own_hybrid):
    edit_json(own_hybrid / "config.json", mine=1)
    edited = (own_hybrid / "config.json").read_bytes()
    assert "config.json.old" in checkpoint("convert", source, own_hybrid).err
    assert contents(own_hybrid) == contents(hybrid) | {"config.json.old": edited}


def test_a_source_that_has_changed_is_not_mixed_in(own_source, own_hybrid):
    changed = shard_of(own_source, "model.norm.weight")
    flip(changed, read_entries(changed)["model.norm.weight"].start)
    flip(shard := own_hybrid / changed.name)
    before = shard.read_bytes()
    done = checkpoint("convert", own_source, own_hybrid)
    assert (done.status, "does not come out as it did" in done.err, shard.read_bytes()) == (2, True, before)


def test_a_mending_that_is_cut_off_resumes(source, hybrid, own_hybrid):
    flip(own_hybrid / SHARD)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        assert "File too large" in checkpoint("convert", source, own_hybrid).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert checkpoint("convert", source, own_hybrid).status == 0
    assert contents(own_hybrid) == contents(hybrid)


def test_a_manifest_that_omits_a_shard_is_not_called_complete(source, own_hybrid):
    manifest = json.loads((own_hybrid / MANIFEST).read_text())
    del manifest["files"][SHARD]
    (own_hybrid / MANIFEST).write_text(json.dumps(manifest))
    assert f"does not list {SHARD}" in checkpoint("convert", source, own_hybrid).err
