"""Test the files that `rigserve configs` writes, and its check of a Serve config."""

import shutil
from pathlib import Path

import pytest
import yaml
from installer.sources import WheelFile
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

from rigserve.app import build
from rigserve.cli.main import app
from rigserve.common.errors import UserError
from rigserve.configs.wheel import WHEEL_NAME
from scripts.write_ray_configs import COMMANDS

ROOT = Path(__file__).parents[2]
TWO_HOSTS = ROOT / "ray_configs/rigs/cmp8-blackwell2.yaml"


def configs(*args):
    return CliRunner().invoke(app, ["configs", *map(str, args)], catch_exceptions=False).output


def edited(source, target, old, new):
    text = source.read_text()
    assert old in text
    target.write_text(text.replace(old, new, 1))
    return target


@pytest.mark.parametrize("folder", COMMANDS)
def test_shipped_files_are_what_the_command_writes_and_what_ray_takes(folder, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "ray_configs/rigs", tmp_path / "ray_configs/rigs")
    monkeypatch.chdir(tmp_path)
    configs(*COMMANDS[folder].split(), "--out", folder)
    (served,) = Path(folder).glob("glm*.yaml")
    for name in ("cluster.yaml", served.name, "firewall.nft"):
        assert Path(folder, name).read_text() == (ROOT / folder / name).read_text(), "run `make configs`"
    assert configs("--check", served) == f"{served} is valid.\n"
    validate_config(prepare_config(yaml.safe_load(Path(folder, "cluster.yaml").read_text())))
    ServeDeploySchema.model_validate(yaml.safe_load(served.read_text()))


@pytest.mark.parametrize(
    ("name", "rig", "model"),
    [
        ("serve-v1.yaml", "cmp8-blackwell2.yaml", "glm-5.3"),
        ("serve-v1-dcp.yaml", "blackwell4.yaml", "glm-5.2-exl3"),
        ("serve-v1-chosen.yaml", "cmp8.yaml", "glm-5.3"),
        ("serve-v1-context-drafts.yaml", "cmp8.yaml", "glm-5.3"),
        ("serve-v1-source.yaml", "cmp8.yaml", "glm-5.3"),
        ("serve-v1-disk-cache.yaml", "cmp8.yaml", "glm-5.3"),
    ],
)
def test_configs_stored_with_a_release_still_open(name, rig, model):
    stored = Path(__file__).with_name("stored") / name
    assert "is valid" in configs("--check", stored, TWO_HOSTS.with_name(rig), "--model", model)
    assert build(yaml.safe_load(stored.read_text())["applications"][0]["args"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_seqs: 8", "max_seq: 8", r"line \d+: .*max_seq"),
        ("logging_config", "loging_config", "did you mean logging_config"),
        ("proxy_location: Disabled", "proxy_location: HeadOnly", "a port of its own"),
        ("layers: 30", "layers: 31", "79 layers, and the model has 78"),
        ("kernels: portable", "kernels: stock", "only the portable kernels"),
        ("gpu: rtx-pro-6000", "gpu: h100", "stage 0 needs 2 free h100 cards"),
        ("context: 524288", "context: 1048576", "(?i)stage 0"),
        ("context: 524288", "context: 524288000", "layout.context should be less than"),
        ("mtp: 2", "mtp: 9", "layout.mtp should be less than or equal to 8"),
        ("layers: 30", "layers: 29", "takes the model to be the preset glm-5.3, by its served_name; give --model"),
        ("min: 1", "min: 2", r"min \(2\) is above max"),
        ("vllm_args: []", "vllm_args: [-tp, 4]", "use --tp"),
        ("model_paths: {}", "model_paths: {cpm: /x}", "'cpm', which is not a host"),
        ("    version: 1", "    version: 2", "version"),
        ("rigserve.app:build", "rigserve:build", "should be rigserve.app:build"),
    ],
)
def test_check_names_the_mistake(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        configs("--check", edited(ROOT / "ray_configs/glm53.yaml", tmp_path / "edited.yaml", old, new), TWO_HOSTS)


def test_context_parallelism_is_shown_and_exl3_refuses_what_its_ranks_would(tmp_path):
    four = (TWO_HOSTS.with_name("blackwell4.yaml"), "--model", "glm-5.2-exl3")
    said = " ".join(configs(*four, "--context", "512K", "--out", tmp_path).split())
    assert all(part in said for part in ("TP4 (DCP4) x PP1", "of prefill", "Draft weights int8"))
    with pytest.raises(UserError, match="cannot run with vLLM's --load-format"):
        configs(*four, "--out", tmp_path, "--", "--load_format=safetensors")
    path = edited(tmp_path / "glm52exl3.yaml", tmp_path / "ep.yaml", "vllm_args: []", "vllm_args: [-ep]")
    with pytest.raises(UserError, match="cannot run with vLLM's -ep"):
        configs("--check", path)
    path = edited(tmp_path / "glm52exl3.yaml", tmp_path / "wide.yaml", "tokens: 2048", "tokens: 8192")
    with pytest.raises(UserError, match=r"would fit with .*--max-batched-tokens 2048"):
        configs("--check", edited(path, path, "tokens: 8192", "tokens: 32768"))


def test_check_says_what_it_could_not_check(tmp_path):
    path = edited(ROOT / "ray_configs/glm53.yaml", tmp_path / "open.yaml", "127.0.0.1", "0.0.0.0")
    path.write_bytes(path.read_text().replace("glm-5.3", "mine").replace("\n", "\r\n").encode("utf-8-sig"))
    notes = configs("--check", path)
    assert all(words in notes for words in ("no key file", "give --model", "give the rig file"))


def test_check_warns_of_a_key_file_that_others_can_write_and_of_a_short_key(tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("keys: [{name: me, key: x}]")
    keys.chmod(0o666)
    config = yaml.safe_load((ROOT / "ray_configs/glm53.yaml").read_text())
    config["applications"][0]["args"]["router"]["key_file"] = str(keys)
    (path := tmp_path / "keyed.yaml").write_text(yaml.safe_dump(config))
    notes = configs("--check", path)
    assert all(words in notes for words in ("is valid", "Other users can write", "under 16 characters"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    address: 192.0.2.11\n", "", "host bw needs an IPv4 `address`"),
        ("192.0.2.11", "127.0.0.1", "loopback"),
        ("192.0.2.11", "192.0.2.10", "two hosts have the address"),
        ("    model_path: /data/glm53-hybrid\n", "", "give host bw a `model_path`"),
    ],
)
def test_a_rig_that_cannot_be_launched_writes_nothing(tmp_path, old, new, message):
    shutil.copytree(TWO_HOSTS.parent, tmp_path / "rigs")
    with pytest.raises(UserError, match=message):
        configs(
            edited(TWO_HOSTS, tmp_path / "rigs/rig.yaml", old, new), "--model", "glm-5.3", "--out", tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def test_writing_again_keeps_an_edited_config_and_packs_the_same_wheel(tmp_path):
    command = (ROOT / "ray_configs/rigs/cmp8.yaml", "--model", "glm-5.3", "--out", tmp_path, "--tp", 2)
    configs(*command)
    wheel = (tmp_path / "hosts" / WHEEL_NAME).read_bytes()
    (tmp_path / "glm53.yaml").write_text("mine")
    configs(*command, "--", "--max-logprobs", 5)
    assert (tmp_path / "glm53.yaml.old").read_text() == "mine"
    assert yaml.safe_load((tmp_path / "glm53.yaml").read_text())["applications"][0]["args"]["vllm_args"] == [
        "--max-logprobs",
        "5",
    ]
    assert (tmp_path / "hosts" / WHEEL_NAME).read_bytes() == wheel
    with WheelFile.open(tmp_path / "hosts" / WHEEL_NAME) as packed:
        packed.validate_record()
        names = {path for (path, _, _), _, _ in packed.get_contents()}
    assert {"rigserve/patches/rebind.py", "rigserve/constraints.txt"} <= names


def test_the_two_host_config_needs_no_toolkit_and_tunes_unless_told_not_to(tmp_path):
    def written(*options):
        configs(TWO_HOSTS, "--model", "glm-5.3", "--tp", 2, "--layers", "30,12,12,12,12", "--out", tmp_path, *options)
        return yaml.safe_load((tmp_path / "glm53.yaml").read_text())["applications"][0]["args"]

    args = written()
    assert ({stage["kernels"] for stage in args["layout"]["stages"]}, args["tune"]) == ({"portable"}, True)
    assert written("--no-tune")["tune"] is False


def test_check_counts_the_buffers_of_a_stock_stage_among_portable_ones(tmp_path):
    stored = Path(__file__).with_name("stored") / "serve-v1.yaml"
    with pytest.raises(UserError, match="the KV cache would hold"):
        configs("--check", edited(stored, tmp_path / "long.yaml", "524288", "800000"), TWO_HOSTS, "--model", "glm-5.3")


def test_a_family_is_written_and_checked_and_one_that_cannot_run_is_not_written(tmp_path):
    rig = edited(
        TWO_HOSTS.with_name("cmp8.yaml"),
        tmp_path / "rig.yaml",
        "two-switches",
        str(TWO_HOSTS.with_name("two-switches")),
    )
    configs(rig, "--model", "deepseek-v4.1-flash", "--out", tmp_path / "out", "--sessions", "12x100K")
    (path,) = (each for each in (tmp_path / "out").glob("*.yaml") if "applications" in each.read_text())
    assert all(words in path.read_text() for words in ("family: deepseek-v4.1", "kv_cache: nvfp4", "max_seqs: 12"))
    assert "is valid" in configs(rig, "--check", path)
    with pytest.raises(UserError, match=r"for the family 'deepseek-v4\.1', and the model is of 'glm-5'"):
        configs("--check", path, "--model", "glm-5.3")
    with pytest.raises(UserError, match="need a Hopper or Blackwell card"):
        configs(rig, "--model", "deepseek-v4-flash", "--out", tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_a_stored_config_stays_valid_for_a_model_that_the_planner_refuses(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3_text"}')
    notes = configs("--check", ROOT / "ray_configs/glm53.yaml", "--model", tmp_path)
    assert all(words in notes for words in ("is valid", "were not checked", "'gemma3_text'"))
