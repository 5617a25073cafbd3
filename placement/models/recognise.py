"""Finds the family of a `config.json`, and refuses a config that no family describes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import AliasChoices, AliasPath, ValidationError

from rigserve.common.errors import UnknownModelError, UserError
from rigserve.common.invalid import InvalidValue
from rigserve.placement.models.families import all_families
from rigserve.placement.models.family import ModelFamily
from rigserve.placement.plan import Layout

_MAY_CHANGE_SHAPE = re.compile(
    r"window|chunk|expert|moe|mamba|ssm|linear|rank|kv|head|dim|size|width|layer|block|hc_|mhc|index|conv|gram|compress"
    r"|hybrid|shared|pattern|mtp|nextn|state|spars|(attention|attn)_type|cross_att|recurren|loop|(^|_)cla(_|$)"
)
"""Models' shapes are set by keys with these words in their names."""
_NEVER_CHANGES_SHAPE = re.compile(
    r"^_|^output_|^vision_|token_ids?$|_(eps|epsilon|theta|iters|coef|bias|dropout|multiplier)$|rope_interleave$"
    r"|layernorm|layer_norm|qk_norm|^(ep_size|moe_router_dtype|chunk_size_feed_forward|prune\w+|tie_encoder_decoder)$"
)


def _text_model(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the part of the config that describes the language model. A multimodal model nests it."""
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def _squashed(name: str) -> str:
    return re.sub(r"(For[A-Z]\w*|Model|MTP|_text)$|_", "", name).lower()


def _family_class(config: Mapping[str, Any], where: object) -> tuple[type[ModelFamily], str]:
    text = _text_model(config)
    model_type = text.get("model_type", config.get("model_type"))
    if not isinstance(model_type, str):
        raise UserError(f"{where} has no 'model_type', which names the model's architecture")
    unknown = model_type
    for family in (each for each in all_families() if model_type in each.MODEL_TYPES):
        # vLLM goes by `architectures`, in which a derived model may differ from the type that it claims.
        names, known = text.get("architectures"), set(map(_squashed, family.MODEL_TYPES))
        others = [str(name) for name in names if _squashed(str(name)) not in known] if isinstance(names, list) else []
        if not others:
            return family, model_type
        unknown = others[0]
    outer = config.get("model_type")
    inside = f" (inside {str(outer)[:60]!r})" if outer not in (None, model_type) else ""
    raise UnknownModelError(
        f"{where} describes the architecture {unknown[:60]!r}{inside}, whose memory rigserve cannot predict. "
        f"It plans these: {'; '.join(family.TITLE for family in all_families())}"
    )


def family_of(config: Mapping[str, Any], where: object = "config.json") -> ModelFamily:
    """Return the config as its family reads it. Raise UserError if it has no family, or a value is impossible."""
    family, model_type = _family_class(config, where)
    merged = {**family.MODEL_TYPES[model_type], **config, **_text_model(config)}
    try:
        return family.model_validate({key: value for key, value in merged.items() if value is not None})
    except ValidationError as invalid:
        if (value := InvalidValue(invalid)).missing:
            raise UserError(f"{where} has no {value.key!r}, which a {model_type!r} model needs") from None
        raise UnknownModelError(f"{where}, a {model_type!r} model: {value}") from None


def planned_family(config: Mapping[str, Any], layout: Layout, where: object = "config.json") -> ModelFamily | None:
    """Return the family of the model that a layout serves, or raise UserError if it was planned for another.

    A layout that names no family may serve any model that vLLM knows, so the result is then None.
    """
    if layout.family is None:
        return None
    family = family_of(config, where)
    if layout.family != family.NAME:
        raise UserError(
            f"the layout was planned for a model of the family {layout.family[:60]!r}, and {where} describes one of "
            f"{family.NAME!r}; write the configs again for this model"
        )
    return (layout.stages[0].kernels == "portable" and family.on_portable_kernels()) or family


def _keys_read(family: ModelFamily) -> Iterator[object]:
    for name, field in type(family).model_fields.items():
        aliases = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else [name]
        yield from (alias.path[0] if isinstance(alias, AliasPath) else alias for alias in aliases)


def require_known_keys(family: ModelFamily, config: Mapping[str, Any], where: object) -> None:
    """Raise UserError if the config sets a key that the family does not read, and that may change the model's shape.

    A key is judged by its name, since tools add all manner of harmless keys to a config.
    """
    known = {*_keys_read(family), *family.HARMLESS_KEYS}
    for key, value in _text_model(config).items():
        if value and key not in known and _MAY_CHANGE_SHAPE.search(key) and not _NEVER_CHANGES_SHAPE.search(key):
            raise UnknownModelError(
                f"{where} sets {key[:60]!r}, which may change the shape of a {family.model_type!r} model in a way that "
                "rigserve cannot predict. If you know that the model does not use it, remove it from the file"
            )
