"""Finds what MODEL names: a preset, a folder, or a model on the Hugging Face hub."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rigserve.checkpoint.folder import is_unfinished
from rigserve.common.errors import UserError
from rigserve.common.yaml_file import suggest
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.config import config_from_folder, shape_from_config, shape_from_folder
from rigserve.placement.models.families.glm5 import as_converted
from rigserve.placement.models.presets import PRESETS, SOURCES
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.models.shards import INDEX, read_index

HUB_TIMEOUT_S = 20
SERVING_FILES = [
    "config.json",
    "hf_quant_config.json",
    "generation_config.json",
    "*.safetensors",
    "*.safetensors.index.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.tiktoken",
    "chat_template*",
]


def _folder(model: str) -> Path | None:
    try:
        path = Path(model).expanduser()
        if path.name == "config.json" and path.is_file():
            return path.parent
        if path.is_file():
            raise UserError(f"{model} is a file; give the folder that holds the model's config.json")
        if is_unfinished(path):
            raise UserError(f"{model} is an unfinished conversion; run `rigserve checkpoint convert` again")
        return path if model and path.is_dir() else None
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot read {model[:200]}: {error}") from None


def is_preset(model: str) -> bool:
    """Return whether `model` names a preset. A folder of the same name takes precedence."""
    return model.lower() in PRESETS and _folder(model) is None


def default_source(model: str) -> str | None:
    """Return the Hugging Face id from which hosts fetch this model, or None for a folder or a preset that has none."""
    if _folder(model):
        return None
    if is_preset(model):
        return SOURCES.get(model.lower())
    _require_hub_id(model.partition("@")[0])
    return model


def _require_hub_id(model: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise UserError(
            f"unknown model {model[:200]!r}: it is not a folder, a Hugging Face id (owner/name) or a preset; "
            f"{suggest(model, PRESETS)}"
        )


def _snapshot(model: str, patterns: Sequence[str] = ()) -> Path:
    """Download the model's config and the files that match `patterns` from the hub, and return their folder."""
    _require_hub_id(model)
    # Imported late, because planning with a preset should start at once.
    from huggingface_hub import errors, get_session, hf_hub_download, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            folder = Path(hf_hub_download(model, "config.json", etag_timeout=HUB_TIMEOUT_S)).parent
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(model, "hf_quant_config.json", revision=folder.name, etag_timeout=HUB_TIMEOUT_S)
        if patterns:
            # Given a commit, the hub's client skips its one request that cannot be given a deadline.
            get_session().timeout = HUB_TIMEOUT_S
            # Files in sub-folders are other formats of the same model.
            snapshot_download(model, revision=folder.name, allow_patterns=list(patterns), ignore_patterns=["*/*"])
        return folder
    except errors.GatedRepoError:
        cause = "it is gated on the Hugging Face hub; accept its terms there and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "the Hugging Face hub has no public model of that name"
    except errors.RemoteEntryNotFoundError:
        cause = "its repository on the Hugging Face hub has no config.json"
    except errors.LocalEntryNotFoundError:
        cause = "it is not in the Hugging Face cache, and the hub is out of reach or refused it"
    except (OSError, errors.HTTPError) as error:
        cause = f"the download failed ({' '.join(str(error).split())[:300]})"
    raise UserError(f"cannot get the model {model!r}: there is no such folder, and {cause}")


def read_shape(model: str) -> ModelShape:
    """Return the model's shape, without downloading any weights."""
    if is_preset(model):
        return shape_from_config(PRESETS[model.lower()])
    return shape_from_folder(_folder(model) or _snapshot(model))


def read_config(model: str) -> dict[str, Any]:
    return PRESETS[model.lower()] if is_preset(model) else config_from_folder(_folder(model) or _snapshot(model))


def shape_as_fetched(folder: Path, where: object = "config.json") -> ModelShape:
    """Return the shape that a source has once it is fetched. `folder` holds its config and any index."""
    config = config_from_folder(folder)
    shape = shape_from_config(config := as_converted(config) or config, where=where)
    # The index gives no sizes, but it shows whether the MTP layer that the config names is there.
    indexed = shape_from_config(config, dict.fromkeys(read_index(folder), 0)) if (folder / INDEX).exists() else shape
    return shape if indexed.mtp else replace(shape, mtp=None, mtp_layers=0)


def index_folder(model: str, rig: Rig) -> Path:
    """Return a folder with the model's index and other small files.

    For a preset, this is the first `model_path` in the rig that exists on this machine.
    """
    if not is_preset(model):
        return _folder(model) or _snapshot(model, [each for each in SERVING_FILES if each != "*.safetensors"])
    for host in rig.hosts:
        if host.model_path and (folder := _folder(host.model_path)):
            return folder
    raise UserError(f"{model} is a preset, which has no files; give the folder that holds the checkpoint")


def fetch_model(model: str) -> Path:
    """Return a folder that vLLM can load, and download the model first if it is on the hub."""
    if is_preset(model):
        raise UserError(f"{model} is a preset, which has no weights; give the folder that holds the checkpoint")
    if folder := _folder(model):
        return folder
    snapshot = _snapshot(model, SERVING_FILES)
    if not any(snapshot.glob("*.safetensors")):
        raise UserError(f"no safetensors weights were found for {model!r}, and rigserve loads no other format")
    return snapshot
