"""Run `rigserve init` on this machine, with stand-ins for `nvidia-smi` and the hub."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from rigserve.cli.main import app
from rigserve.common.errors import UserError
from rigserve.configs.check import check_config
from rigserve.placement.hardware.rig import load_rig
from rigserve.placement.models.families.glm5 import GLM_5
from rigserve.serve_apps.router.requests.keys import Keyring
from rigserve.setup.deploy_folder import Memory, Merge
from tests.fake_hub import REPOSITORY, FakeHub, commit_of
from tests.setup.fake_smi import CMP, LOCKED_CMP, OTHER, write_smi

OUT = Path("my 'rig'")
LAYERS = 8


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The model has a config and an index, and shards whose bytes init has no need of."""
    (model := tmp_path / "model").mkdir()
    config = GLM_5 | {"num_hidden_layers": LAYERS, "quantization_config": {"quant_algo": "NVFP4"}}
    (model / "config.json").write_text(json.dumps(config))
    index = {f"model.layers.{layer}.weight": f"{layer}.safetensors" for layer in range(LAYERS)}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    for shard in index.values():
        (model / shard).write_bytes(bytes(1 << 17))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RIGSERVE_STATE_DIR", str(tmp_path / ".rigserve"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setattr("rigserve.configs.write.pack_wheel", bytes)
    write_smi(tmp_path / "bin", CMP, CMP)
    with FakeHub(model) as server:
        yield server.use(monkeypatch)


def init(*args):
    done = CliRunner().invoke(app, ["init", *map(str, args), "--out", str(OUT)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def serve_args():
    return yaml.safe_load((OUT / "tinynvfp4.yaml").read_text())["applications"][0]["args"]


def test_it_writes_a_rig_a_config_and_a_key_and_a_second_run_keeps_the_owners_edits(hub, tmp_path):
    said = init("--model", REPOSITORY, "--layers", "4,4", "--context", "8K")
    (host,), source = load_rig(OUT / "rig.yaml").hosts, f"{REPOSITORY}@{commit_of(tmp_path / 'model')}"
    assert (host.gpu_types, host.uuids, host.p2p) == (("cmp-170hx",) * 2, ("GPU-a0", "GPU-a1"), None)
    assert (serve_args()["source"], host.env) == (source, {"HF_ENDPOINT": hub.url})
    for text in (f"{hub.url}/{source}, and converts", "1.0 MiB in 8 shards", "no peer access", "serve deploy 'my '"):
        assert text in said
    secret = (OUT / "api.key").read_text().strip()
    assert Keyring("~/.rigserve/keys.yaml").find([secret.encode()]) and secret in said
    assert not (hub.downloads or (tmp_path / ".rigserve/models").exists())
    check_config(OUT / "tinynvfp4.yaml", None, None)

    with (OUT / "rig.yaml").open("a") as file:
        file.write("    read_mb_s: 500  # The drive runs hot.\n")
    config = OUT / "tinynvfp4.yaml"
    config.write_text(config.read_text().replace("drain_s: 900", "drain_s: 60"))
    before = {path: path.read_bytes() for path in OUT.glob("*.*") if path.is_file()}
    hub.revisions.append(shutil.copytree(tmp_path / "model", tmp_path / "newer"))
    assert "Kept your edits in tinynvfp4.yaml" in init()
    assert {path: path.read_bytes() for path in OUT.glob("*.*") if path.is_file()} == before

    write_smi(tmp_path / "bin", CMP, CMP, peers="OK")
    said = init("--context", "16K", "--hosts", f"{host.name},{host.name}")
    (host,), args = load_rig(OUT / "rig.yaml").hosts, serve_args()
    assert (host.p2p, host.read_mb_s, args["drain_s"], args["source"]) == (True, 500, 60, source)
    assert [args["layout"]["context"], *(stage["layers"] for stage in args["layout"]["stages"])] == [16_384, 4, 4]
    assert "+    p2p: true" in said and "The drive runs hot" in (OUT / "rig.yaml.old").read_text()


def test_an_option_replaces_an_edit_a_layout_is_never_mixed_and_an_option_can_be_forgotten(hub, tmp_path):
    config, rig = OUT / "tinynvfp4.yaml", OUT / "rig.yaml"
    OUT.mkdir()
    config.write_text("applications: [{name: rigserve, args: {drain_s: 1}}]  # Not from init.")
    init("--model", REPOSITORY, "--layers", "4,4", "--context", "8K", "--replan")
    assert (serve_args()["drain_s"], serve_args()["layout"]["mtp"]) == (900, 0)  # The index has no MTP layer.
    assert "Not from init" in (OUT / "tinynvfp4.yaml.old").read_text()
    config.write_text(config.read_text().replace("layers: 4", "layers: 3", 1).replace("port: 8000", "port: 81"))
    rig.write_text(rig.read_text().replace("~/.rigserve/models/", "~/mine/"))
    said = init("--tp", 2, "--forget", "layers", "--forget=--replan", "--model-path", "~/typed")
    args = serve_args()
    assert (len(args["layout"]["stages"]), args["replan"], args["model"]) == (1, False, "~/typed")
    assert args["router"]["port"] == 81 and "As in the last run: " in said and "Replaced your edits in rig" in said
    config.write_text(config.read_text().replace("drain_s: 900.0", "drain_s: soon"))
    for args, message in [((), "with your edits.*drain_s"), (("--forget", "layer"), "--layers")]:
        with pytest.raises(UserError, match=message):
            init(*args)


@pytest.mark.parametrize(("model", "message"), [("glm5.3", "did you mean"), ("a/b--c", "cannot look a/b--c up")])
def test_a_mistyped_model_is_named(hub, model, message):
    with pytest.raises(UserError, match=message):
        init("--model", model)


def test_all_that_is_missing_is_listed_at_once_and_nothing_is_written(hub, tmp_path):
    write_smi(tmp_path / "bin", CMP, LOCKED_CMP)
    (occupied := tmp_path / 'last month\'s "model" $(touch x)').mkdir()
    (occupied / "config.json").touch()
    with pytest.raises(UserError) as raised:
        init("--model", REPOSITORY, "--model-path", occupied)
    assert "GPU 1: a CMP 170HX" in str(raised.value) and f"{occupied} holds something other" in str(raised.value)
    write_smi(tmp_path / "bin")
    with pytest.raises(UserError, match=r"(?s)couldn't communicate.*does not have maker/other"):
        init("--model", "maker/other")
    assert not (OUT.exists() or (tmp_path / "x").exists())


def test_a_gated_model_needs_a_token_on_the_host_and_an_unknown_card_gets_a_spec(hub, tmp_path, monkeypatch):
    hub.token = "hf_secret"
    monkeypatch.setattr("huggingface_hub.utils._headers.get_token", lambda: hub.token)
    with pytest.raises(UserError, match="It has no token for"):
        init("--model", REPOSITORY)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    write_smi(tmp_path / "bin", CMP, OTHER)
    init("--model", REPOSITORY, "--layers", "8")
    other = load_rig(OUT / "rig.yaml").hosts[0].cards[1]
    assert (other.name, other.memory_mib, other.sm, other.pcie) == ("rtx-a6000", 49_140, 86, "gen4x8")
    assert not [path for path in OUT.rglob("*") if path.is_file() and hub.token.encode() in path.read_bytes()]


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "a b", "rig@a;b", "a:2222", "'"])
def test_a_host_is_a_name_or_an_address_and_nothing_else(hub, host):
    with pytest.raises(UserError, match="give a host as"):
        CliRunner().invoke(app, ["init", "--model", REPOSITORY, "--", host], catch_exceptions=False)


def test_options_stored_with_a_release_still_open(tmp_path):
    (tmp_path / ".generated").mkdir()
    shutil.copy(Path(__file__).with_name("stored") / "init-v1.json", tmp_path / ".generated/init.json")
    memory = Memory.load(tmp_path)
    assert (memory.options["logins"], list(memory.commits)) == (["rig@192.0.2.11"], ["maker/model"])


VALUES = st.recursive(st.integers(0, 2), lambda inner: st.dictionaries(st.sampled_from("ab"), inner), max_leaves=4)


@settings(max_examples=40)
@given(VALUES, VALUES)
def test_a_merge_takes_whichever_side_has_changed(old, changed):
    assert Merge().of(old, changed, old) == changed == Merge().of(old, old, changed)


def test_a_host_keeps_its_place_under_another_address_and_leaves_when_it_is_no_longer_named():
    head, worker, added = ({"name": name, "address": name * 2} for name in "abc")
    moved = head | {"address": "fast"}
    assert Merge().of([head, worker], [moved, worker], [head | {"p2p": True}, worker]) == [
        moved | {"p2p": True},
        worker,
    ]
    assert Merge().of([head, worker], [head, worker | {"read_mb_s": 5}, added], [head]) == [head, added]
