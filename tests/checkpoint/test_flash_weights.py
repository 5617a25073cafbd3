"""Test the checkpoint commands on GLM-5.3-Flash."""

import json

import pytest

from tests.checkpoint.by_hand import checkpoint, edit, load
from tests.flash import write_flash


def sample(folder, form):
    done = checkpoint("sample", folder, "--family", "glm-5.3-flash", "--format", form, "--shards", 2)
    assert done.status == 0, done.err
    return folder


@pytest.mark.parametrize(("form", "part"), [("bf16", "weight"), ("int4", "weight_packed"), ("nvfp4", "weight_scale")])
def test_a_sample_verifies_until_an_expert_is_cut_short(tmp_path, form, part):
    folder = sample(tmp_path / "flash", form)
    done = checkpoint("verify", folder)
    assert done.status == 0, done.out + done.err
    tensor = min(name for name in load(folder) if name.endswith(f"experts.0.up_proj.{part}"))
    edit(folder, tensor, lambda whole: whole[1:].clone())
    report = checkpoint("verify", folder, "--json").out
    assert not json.loads(report)["ok"]
    assert tensor in report


def test_what_transformers_wrote_verifies(tmp_path):
    write_flash(tmp_path)
    done = checkpoint("verify", tmp_path)
    assert done.status == 0, done.out + done.err


def test_convert_says_that_flash_needs_no_conversion(tmp_path):
    done = checkpoint("convert", sample(tmp_path / "flash", "nvfp4"), tmp_path / "out")
    assert (done.status, "only GLM-5 is converted" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--format", "int4"), "only for --family glm-5.3-flash"),
        (("--family", "glm-5.3-flash", "--format", "exl3"), "only for --family glm-5"),
        (("--family", "glm-5.3-flash", "--layers", 1), "--layers 2 or more"),
    ],
)
def test_options_that_do_not_fit_the_family_write_nothing(tmp_path, options, cause):
    done = checkpoint("sample", tmp_path / "flash", *options)
    assert (done.status, cause in done.err, (tmp_path / "flash").exists()) == (2, True, False)
