import json

import pytest
from huggingface_hub import constants

from rigserve.common.errors import UserError
from rigserve.models import fetch_model, is_preset, read_shape
from tests.placement.examples import GLM, LLAMA, LLAMA_CONFIG


@pytest.fixture(autouse=True)
def snapshot(tmp_path, monkeypatch):
    """An offline Hugging Face cache that holds the config of `some/llama`."""
    repository = tmp_path / "hub/models--some--llama"
    folder = repository / "snapshots" / ("a" * 40)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(LLAMA_CONFIG))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(folder.name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder


def test_a_preset_a_folder_and_a_hub_id(snapshot):
    assert read_shape("GLM-5.3") == read_shape("glm-5.2") == GLM
    assert read_shape("some/llama") == read_shape(str(snapshot)) == read_shape(str(snapshot / "config.json")) == LLAMA


def test_a_folder_wins_over_a_preset_of_its_name(snapshot, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert is_preset("glm-5.3")
    (tmp_path / "glm-5.3").symlink_to(snapshot)
    assert not is_preset("glm-5.3")
    assert read_shape("glm-5.3") == LLAMA


def test_fetching_needs_weights(snapshot):
    with pytest.raises(UserError, match="preset"):
        fetch_model("glm-5.3")
    with pytest.raises(UserError, match="no safetensors"):
        fetch_model("some/llama")
    (snapshot / "model.safetensors").touch()
    assert fetch_model("some/llama") == fetch_model(str(snapshot)) == snapshot


@pytest.mark.parametrize(
    ("model", "message"),
    [("glm5.3", "did you mean glm-5.3"), ("/no/such", "not a folder"), ("", "unknown"), ("some/other", "not in the")],
)
def test_unknown_models(model, message):
    with pytest.raises(UserError, match=message):
        read_shape(model)
