"""Reads a separate DFlash drafter's config, and gives the shape of a model that drafts with it and not with MTP."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rigserve.common.errors import UserError
from rigserve.common.files import parse_json, read_bytes
from rigserve.common.invalid import InvalidValue
from rigserve.placement.models.config import MAX_CONFIG_BYTES, layer_sizes
from rigserve.placement.models.quantization import Quantization
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.plan import Drafter

_ARCHITECTURES = (["DFlash2DraftModel"], ["DFlashDraftModel"])


def _window(config: Mapping[str, Any], own: Mapping[str, Any], where: Path) -> object:
    """Return the sliding window of every layer, or 0 if they all attend to the whole context."""
    kinds = set(map(str, config.get("layer_types") or ()))
    if len(kinds) > 1:
        raise UserError(f"{where} mixes kinds of attention in layer_types, which rigserve cannot size")
    slides = own.get("use_swa") or kinds == {"sliding_attention"}
    return own.get("swa_window_size", config.get("sliding_window")) if slides else 0


def read_drafter(folder: Path) -> Drafter:
    """Return the drafter whose config.json is in this folder, or raise UserError if we cannot serve it."""
    folder = folder.expanduser().absolute()
    config = parse_json(read_bytes(where := folder / "config.json", MAX_CONFIG_BYTES), where)
    if config.get("architectures") not in _ARCHITECTURES or not isinstance(own := config.get("dflash_config"), dict):
        raise UserError(f"{where} does not describe a DFlash or DFlash2 drafter")
    if config.get("quantization_config"):
        raise UserError(f"{where} describes a quantised drafter; use its BF16 build")
    if not isinstance(config.get("layer_types") or [], list):
        raise UserError(f"{where} has layer_types that are not a list")
    given = {key: value for key, value in (config | own).items() if key in Drafter.model_fields}
    try:
        return Drafter.model_validate(given | {"path": str(folder), "sliding_window": _window(config, own, where)})
    except ValidationError as invalid:
        raise UserError(f"{where}: {InvalidValue(invalid)}") from None


def as_served(shape: ModelShape, kernels: str | None, drafter: Drafter | None) -> ModelShape:
    """Return the shape as these kernels hold the model, and with any separate drafter in place of its MTP layer."""
    shape = shape.on_kernels(kernels)
    if drafter is None:
        return shape
    if not (family := shape.family.with_drafter(drafter)):
        raise UserError("--drafter is only for GLM-5.3-Flash, and not with --kernels stock")
    theirs, ours = (drafter.hidden_size, drafter.vocab_size), (family.hidden_size, family.vocab_size)
    if theirs != ours or max(drafter.target_layer_ids) >= shape.layers:
        raise UserError(f"the drafter in {drafter.path} was made for a model of another width, vocabulary or depth")
    layer = layer_sizes(family, shape.layers, Quantization({}), {}, None)
    return replace(shape, family=family, mtp=layer, mtp_layers=drafter.num_hidden_layers)
