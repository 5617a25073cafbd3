"""Derives a ModelShape from a Hugging Face `config.json`, by asking the model's family about each layer."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rigserve.common.errors import UserError
from rigserve.common.files import parse_json, read_bytes
from rigserve.placement.models.exl3 import Exl3, exl3_of
from rigserve.placement.models.family import ModelFamily
from rigserve.placement.models.headers import stored_sizes
from rigserve.placement.models.quantization import BF16, Quantization
from rigserve.placement.models.recognise import family_of, require_known_keys
from rigserve.placement.models.shape import Layer, LayerWeights, ModelShape

MAX_CONFIG_BYTES = 8 * 2**20


def layer_sizes(
    family: ModelFamily, index: int, quantization: Quantization, stored: Mapping[str, int], exl3: Exl3 | None
) -> Layer:
    nbytes: Counter[str] = Counter(replicated=2 * sum(family.vectors(index).values()))
    params: Counter[str] = Counter()
    draft_params: Counter[str] = Counter()
    unpacked, drafts, (experts, chosen) = 0, index >= family.num_hidden_layers, family.expert_counts(index)
    for name, rows, columns, role, quantised, item_bytes in family.linears(index):
        names, copies = family.stored_names(index, name), experts if role == "experts" else 1
        size = quantization.format_of(*names).nbytes(rows, columns) if quantised else item_bytes * rows * columns
        if exl3 and role == "experts" and not drafts:
            size = exl3.nbytes(family.expert_width, family.hidden_size)
        size = stored.get(names[0]) or size
        nbytes[role] += copies * size
        params[role] += copies * rows * columns
        large = role == "experts" or name.endswith(("q_b_proj", "o_proj", "eh_proj"))
        if drafts and large and size == BF16.nbytes(rows, columns):
            draft_params[role] += copies * rows * columns
        if name.endswith("kv_b_proj") and size < BF16.nbytes(rows, columns):
            unpacked = BF16.nbytes(rows, columns)
    trellises = exl3 is not None and nbytes["experts"] < 2 * params["experts"]
    in_bytes, in_params, as_drafter = (LayerWeights(**each) for each in (nbytes, params, draft_params))
    share = chosen / experts if experts else 0
    return Layer(in_bytes, in_params, family.attention(index), share, unpacked, trellises, as_drafter)


def shape_from_config(
    config: Mapping[str, Any], stored: Mapping[str, int] | None = None, where: object = "config.json"
) -> ModelShape:
    """Return the model's shape. Sizes in `stored`, from safetensors headers, win over those that the config implies."""
    family, exl3 = family_of(config, where), exl3_of(config, where)
    require_known_keys(family, config, where)
    count, stored = family.num_hidden_layers, {family.standard_name(name): n for name, n in (stored or {}).items()}
    if not all(family.expert_width if family.expert_counts(n)[0] else family.intermediate_size for n in range(count)):
        raise UserError(f"{where} has no 'intermediate_size', which a {family.model_type!r} model needs")
    present = {module.split(".")[2] for module in stored if module.startswith("model.layers.")}
    complete = all(str(index) in present for index in range(count))
    try:
        quantization = Quantization({} if exl3 else family.quantization())
    except ValueError as error:
        if not complete:
            raise UserError(f"{where}: {error}") from None
        quantization = Quantization({})
    # Many quantised checkpoints drop the MTP layer and leave it in their config.
    mtp_layers = 0 if complete and str(count) not in present else family.drafter_layers
    vocabulary = family.vocab_size, family.hidden_size
    return ModelShape(
        family=family,
        blocks=tuple(layer_sizes(family, index, quantization, stored, exl3) for index in range(count)),
        mtp=layer_sizes(family, count, quantization, stored, exl3) if mtp_layers else None,
        mtp_layers=mtp_layers,
        embedding_bytes=BF16.nbytes(*vocabulary),
        head_bytes=stored.get("lm_head") or quantization.format_of("lm_head").nbytes(*vocabulary),
        exl3=exl3,
        multimodal="vision_config" in config,
    )


def config_from_folder(folder: Path) -> dict[str, Any]:
    """Read config.json, and add the quantisation block that older ModelOpt checkpoints keep in a separate file."""
    path, modelopt = folder / "config.json", folder / "hf_quant_config.json"
    config = parse_json(read_bytes(path, MAX_CONFIG_BYTES), path)
    if not config.get("quantization_config") and modelopt.exists():
        config["quantization_config"] = parse_json(read_bytes(modelopt, MAX_CONFIG_BYTES), modelopt).get("quantization")
    return config


def shape_from_folder(folder: Path) -> ModelShape:
    """Return the shape of the model in a folder. It needs only config.json, but uses any shards that are there."""
    return shape_from_config(config_from_folder(folder), stored_sizes(folder), folder / "config.json")
