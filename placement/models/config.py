"""Derives a ModelShape from a Hugging Face `config.json`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from rigserve.common.errors import UserError
from rigserve.common.files import parse_json, read_bytes
from rigserve.common.invalid import InvalidValue
from rigserve.placement.models.exl3 import Exl3, exl3_of
from rigserve.placement.models.headers import stored_sizes
from rigserve.placement.models.quantization import BF16, Quantization
from rigserve.placement.models.shape import Layer, LayerWeights, ModelShape

MAX_CONFIG_BYTES = 8 * 2**20
MAX_LAYERS = 256

Size = Annotated[int, Field(ge=1, le=2**27)]
Count = Annotated[int, Field(ge=0, le=2**20)]


class _Config(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    model_type: str
    num_hidden_layers: int = Field(ge=1, le=MAX_LAYERS)
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    vocab_size: Size
    max_position_embeddings: Size
    num_key_value_heads: Count = 0
    head_dim: Count = 0
    tie_word_embeddings: bool = False
    q_lora_rank: Count = 0
    kv_lora_rank: Count = 0
    qk_nope_head_dim: Count = 0
    qk_rope_head_dim: Count = 0
    v_head_dim: Count = 0
    experts: Count = Field(0, validation_alias=AliasChoices("n_routed_experts", "num_local_experts", "num_experts"))
    num_experts_per_tok: Size = 1
    n_shared_experts: Count = 0
    moe_intermediate_size: Count = 0
    first_k_dense_replace: Count = 0
    moe_layer_freq: Size = 1
    num_nextn_predict_layers: Count = 0
    index_topk: Count = 0
    index_n_heads: Count = 0
    index_head_dim: Count = 0
    indexer_types: list[Literal["full", "shared"]] = []
    index_topk_pattern: str | list[str] = ""
    index_topk_freq: Size = 1
    index_skip_topk_offset: Count = 2
    quantization_config: dict[str, Any] = {}

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or max(1, self.hidden_size // self.num_attention_heads)

    @property
    def expert_width(self) -> int:
        return self.moe_intermediate_size or self.intermediate_size

    def has_indexer(self, layer: int) -> bool:
        """Read the config's keys in the same order of precedence as vLLM. An MTP layer always has an indexer."""
        if not self.index_topk or layer >= self.num_hidden_layers:
            return bool(self.index_topk)
        if marks := self.indexer_types or self.index_topk_pattern:
            return layer >= len(marks) or marks[layer] not in ("shared", "S")
        return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and layer >= self.first_k_dense_replace and layer % self.moe_layer_freq == 0


class _Linear(NamedTuple):
    name: str
    rows: int
    columns: int
    role: str = "split"
    """The field of LayerWeights that it counts towards."""
    quantised: bool = True


def _mlp(prefix: str, hidden: int, width: int, role: str = "split") -> Iterator[_Linear]:
    yield _Linear(f"{prefix}.gate_proj", width, hidden, role)
    yield _Linear(f"{prefix}.up_proj", width, hidden, role)
    yield _Linear(f"{prefix}.down_proj", hidden, width, role)


def _linears(c: _Config, layer: int) -> Iterator[_Linear]:
    hidden, heads = c.hidden_size, c.num_attention_heads
    if c.kv_lora_rank:
        query = heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
        if c.q_lora_rank:
            yield _Linear("self_attn.q_a_proj", c.q_lora_rank, hidden, "replicated")
            yield _Linear("self_attn.q_b_proj", query, c.q_lora_rank)
        else:
            yield _Linear("self_attn.q_proj", query, hidden)
        yield _Linear("self_attn.kv_a_proj_with_mqa", c.kv_lora_rank + c.qk_rope_head_dim, hidden, "replicated")
        yield _Linear("self_attn.kv_b_proj", heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank)
        yield _Linear("self_attn.o_proj", hidden, heads * c.v_head_dim)
    else:
        yield _Linear("self_attn.q_proj", heads * c.head_width, hidden)
        yield _Linear("self_attn.k_proj", c.kv_heads * c.head_width, hidden, "kv_heads")
        yield _Linear("self_attn.v_proj", c.kv_heads * c.head_width, hidden, "kv_heads")
        yield _Linear("self_attn.o_proj", hidden, heads * c.head_width)
    if c.has_indexer(layer):
        yield _Linear("self_attn.indexer.wq_b", c.index_n_heads * c.index_head_dim, c.q_lora_rank, "replicated")
        yield _Linear("self_attn.indexer.wk", c.index_head_dim, hidden, "replicated")
        yield _Linear("self_attn.indexer.weights_proj", c.index_n_heads, hidden, "replicated", quantised=False)
    if c.has_experts(layer):
        yield _Linear("mlp.gate", c.experts, hidden, "replicated", quantised=False)
        yield from _mlp("mlp.experts.0", hidden, c.expert_width, "experts")
        yield from _mlp("mlp.shared_experts", hidden, c.n_shared_experts * c.expert_width)
    else:
        yield from _mlp("mlp", hidden, c.intermediate_size)
    if layer >= c.num_hidden_layers:
        yield _Linear("eh_proj", hidden, 2 * hidden, "replicated", quantised=False)


def _layer(c: _Config, index: int, quantization: Quantization, stored: Mapping[str, int], exl3: Exl3 | None) -> Layer:
    nbytes: Counter[str] = Counter(replicated=2 * (2 * c.hidden_size + c.q_lora_rank + c.kv_lora_rank))  # The norms.
    params: Counter[str] = Counter()
    draft_params: Counter[str] = Counter()
    unpacked = 0
    for name, rows, columns, role, quantised in _linears(c, index):
        module = f"model.layers.{index}.{name}"
        copies = c.experts if role == "experts" else 1
        form = quantization.format_of(module) if quantised else BF16
        size = stored.get(module) or form.nbytes(rows, columns)
        if exl3 and role == "experts" and module not in stored and index < c.num_hidden_layers:
            size = exl3.nbytes(c.expert_width, c.hidden_size)
        nbytes[role] += copies * size
        params[role] += copies * rows * columns
        large = role == "experts" or name.endswith(("q_b_proj", "o_proj", "eh_proj"))
        if index == c.num_hidden_layers and large and size == BF16.nbytes(rows, columns):
            draft_params[role] += copies * rows * columns
        if name.endswith("kv_b_proj") and size < BF16.nbytes(rows, columns):
            unpacked = BF16.nbytes(rows, columns)
    trellises = exl3 is not None and nbytes["experts"] < 2 * params["experts"]
    in_bytes, in_params, as_drafter = (LayerWeights(**each) for each in (nbytes, params, draft_params))
    return Layer(in_bytes, in_params, c.has_indexer(index), unpacked, trellises, as_drafter)


def _validate(config: Mapping[str, Any], where: object) -> _Config:
    text = config.get("text_config")
    merged = {**config, **text} if isinstance(text, dict) else config
    try:
        return _Config.model_validate({key: value for key, value in merged.items() if value is not None})
    except ValidationError as invalid:
        if (value := InvalidValue(invalid)).missing:
            raise UserError(
                f"{where} has no {value.key!r}; rigserve plans GLM-5, DeepSeek-V3.2 and Llama-like models"
            ) from None
        raise UserError(f"{where}: {value}") from None


def shape_from_config(
    config: Mapping[str, Any], stored: Mapping[str, int] | None = None, where: object = "config.json"
) -> ModelShape:
    """Return the model's shape. Sizes in `stored`, from safetensors headers, win over those that the config implies."""
    c, stored = _validate(config, where), stored or {}
    count, exl3 = c.num_hidden_layers, exl3_of(config, where)
    present = {module.split(".")[2] for module in stored if module.startswith("model.layers.")}
    complete = all(str(index) in present for index in range(count))
    try:
        quantization = Quantization({} if exl3 else c.quantization_config)
    except ValueError as error:
        if not complete:
            raise UserError(f"{where}: {error}") from None
        quantization = Quantization({})
    # Many quantised checkpoints drop the MTP layer and leave it in their config.
    mtp_layers = 0 if complete and str(count) not in present else c.num_nextn_predict_layers
    widths = {c.expert_width if c.has_experts(index) else c.intermediate_size for index in range(count)}
    return ModelShape(
        model_type=c.model_type,
        blocks=tuple(_layer(c, index, quantization, stored, exl3) for index in range(count)),
        mtp=_layer(c, count, quantization, stored, exl3) if mtp_layers else None,
        mtp_layers=mtp_layers,
        max_context=c.max_position_embeddings,
        hidden=c.hidden_size,
        heads=c.num_attention_heads,
        kv_heads=c.kv_heads,
        head_dim=c.head_width,
        vocab=c.vocab_size,
        mlp_widths=tuple(sorted(widths)),
        embedding_bytes=BF16.nbytes(c.vocab_size, c.hidden_size),
        head_bytes=stored.get("lm_head") or quantization.format_of("lm_head").nbytes(c.vocab_size, c.hidden_size),
        tied_head=c.tie_word_embeddings,
        latent_dim=c.kv_lora_rank,
        rope_dim=c.qk_rope_head_dim,
        experts=c.experts,
        active_experts=min(c.experts, c.num_experts_per_tok),
        index_topk=c.index_topk,
        index_heads=c.index_n_heads,
        index_dim=c.index_head_dim,
        expert_width=c.expert_width,
        exl3=exl3,
    )


def linears_by_layer(config: Mapping[str, Any], where: object) -> list[dict[str, tuple[int, int]]]:
    """Return each layer's weights as (rows, columns), including the first MTP layer's. Expert 0 stands for all."""
    c = _validate(config, where)
    layers = range(c.num_hidden_layers + 1)
    return [{each.name: (each.rows, each.columns) for each in _linears(c, layer)} for layer in layers]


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
