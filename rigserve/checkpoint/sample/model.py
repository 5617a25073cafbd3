"""A small random GLM with an MTP layer, for tests and for trying a rig before a 400 GiB download.

It writes nonsense. Its weights are scaled so that attention changes what it writes, yet the last token counts for
enough that the drafter is often right.
"""

import json
import string
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from rigserve.checkpoint.sample import trellises
from rigserve.checkpoint.sample.nvfp4 import modelopt_config, quantise_experts
from rigserve.checkpoint.sample.tokenizer import VOCABULARY, write_tokenizer
from rigserve.common.errors import UserError
from rigserve.placement.models.exl3 import Exl3
from rigserve.placement.models.shards import INDEX, layer_of

_TINY = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_attention_heads": 4,
    "q_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "index_n_heads": 16,
    "index_topk": 128,
}
_REAL_ATTENTION = {
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "moe_intermediate_size": 256,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_topk": 2048,
}
_OUTSIDE = {"model.embed_tokens.weight": -1, "model.norm.weight": 1000, "lm_head.weight": 1000}
"""Where the tensors of no layer go in the order of layers."""

Shapes = Iterator[tuple[str, tuple[int, ...], float]]
"""Each tensor's name, its shape, and the size of its outputs for inputs of size one."""


def sample_config(layers: int, real_attention: bool) -> dict[str, Any]:
    sizes = _REAL_ATTENTION if real_attention else _TINY
    return sizes | {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 32768,
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 1,
        "num_key_value_heads": sizes["num_attention_heads"],
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "rope_interleave": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 8000000},
        "index_head_dim": 128,
        "indexer_rope_interleave": True,
        "indexer_types": ["shared" if layer % 3 else "full" for layer in range(layers)],
        "index_share_for_mtp_iteration": True,
        "first_k_dense_replace": 1,
        "mlp_layer_types": ["dense"] + ["sparse"] * (layers - 1),
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }


def _mlp(prefix: str, hidden: int, width: int, size: float) -> Shapes:
    yield f"{prefix}.gate_proj.weight", (width, hidden), 1
    yield f"{prefix}.up_proj.weight", (width, hidden), 1
    yield f"{prefix}.down_proj.weight", (hidden, width), size


def _layer(config: dict[str, Any], layer: int) -> Shapes:
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["q_lora_rank"]
    plain, value, layers = config["qk_nope_head_dim"], config["v_head_dim"], config["num_hidden_layers"]
    size = 0.5 / layers**0.5
    yield "input_layernorm.weight", (hidden,), 1
    yield "post_attention_layernorm.weight", (hidden,), 1
    yield "self_attn.q_a_proj.weight", (rank, hidden), 1
    yield "self_attn.q_a_layernorm.weight", (rank,), 1
    yield "self_attn.q_b_proj.weight", (heads * (plain + 64), rank), 2.5
    yield "self_attn.kv_a_proj_with_mqa.weight", (512 + 64, hidden), 1
    yield "self_attn.kv_a_layernorm.weight", (512,), 1
    yield "self_attn.kv_b_proj.weight", (heads * (plain + value), 512), 1
    yield "self_attn.o_proj.weight", (hidden, heads * value), 2 * size
    if layer == layers or config["indexer_types"][layer] == "full":
        yield "self_attn.indexer.wq_b.weight", (config["index_n_heads"] * 128, rank), 1
        yield "self_attn.indexer.wk.weight", (128, hidden), 1
        yield "self_attn.indexer.weights_proj.weight", (config["index_n_heads"], hidden), 1
        yield "self_attn.indexer.k_norm.weight", (128,), 1
        yield "self_attn.indexer.k_norm.bias", (128,), 0.05
    if layer < config["first_k_dense_replace"]:
        yield from _mlp("mlp", hidden, config["intermediate_size"], size)
        return
    yield "mlp.gate.weight", (config["n_routed_experts"], hidden), 1
    yield "mlp.gate.e_score_correction_bias", (config["n_routed_experts"],), 0.01
    yield from _mlp("mlp.shared_experts", hidden, config["moe_intermediate_size"], size)
    for expert in range(config["n_routed_experts"]):
        yield from _mlp(f"mlp.experts.{expert}", hidden, config["moe_intermediate_size"], size / 4)


def _weights(config: dict[str, Any], printable: list[int], seed: int) -> dict[str, torch.Tensor]:
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    mtp = f"model.layers.{layers}"
    shapes: list[tuple[str, tuple[int, ...], float]] = [
        ("model.embed_tokens.weight", (VOCABULARY, hidden), hidden**0.5),
        ("model.norm.weight", (hidden,), 1),
        ("lm_head.weight", (VOCABULARY, hidden), 3),
        *((f"{mtp}.{norm}.weight", (hidden,), 1) for norm in ("enorm", "hnorm", "shared_head.norm")),
    ]
    for layer in range(layers + 1):
        shapes += [(f"model.layers.{layer}.{name}", shape, size) for name, shape, size in _layer(config, layer)]
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, shape, size in shapes:
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 2:
            weights[name] = noise * size / shape[1] ** 0.5
        else:
            weights[name] = noise * size if name.endswith("bias") else size + noise / 10
    # The drafter guesses from the next token's embedding, and a little of the target's state.
    weights[f"{mtp}.eh_proj.weight"] = torch.cat([torch.eye(hidden) * 2, torch.eye(hidden) / 20], 1)
    weights["lm_head.weight"] *= torch.isin(torch.arange(VOCABULARY), torch.tensor(printable))[:, None]
    return {name: tensor if "correction" in name else tensor.bfloat16() for name, tensor in weights.items()}


def _save(weights: dict[str, torch.Tensor], folder: Path, shards: int) -> None:
    """Shards are cut by size alone, so a layer, or a weight and its scales, may lie in two."""
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    names = sorted(weights, key=lambda name: layer if (layer := layer_of(name)) is not None else _OUTSIDE[name])
    total, position, parts = sum(tensor.nbytes for tensor in weights.values()), 0, defaultdict(list)
    for name in names:
        parts[position * shards // total].append(name)
        position += weights[name].nbytes
    index: dict[str, str] = {}
    for number, part in enumerate(parts.values(), 1):
        shard = f"model-{number:05}-of-{len(parts):05}.safetensors"
        save_file({name: weights[name] for name in part}, folder / shard, {"format": "pt"})
        index |= dict.fromkeys(part, shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": index}, indent=2))


def write_sample(
    folder: Path,
    layers: int,
    real_attention: bool,
    seed: int,
    nvfp4: bool = False,
    shards: int = 1,
    exl3: Exl3 | None = None,
) -> None:
    """The folder appears whole or not at all, and never over other files."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} is not empty; name a new folder")
        folder = folder.resolve()
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".rigserve-") as scratch:
            draft = Path(scratch, "model")
            tokenizer = write_tokenizer(draft)
            ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
            config = sample_config(layers, real_attention) | ends
            if exl3:
                config |= trellises.config_for(exl3, config["moe_intermediate_size"])
            (draft / "generation_config.json").write_text(json.dumps(ends))
            printable = tokenizer.encode(string.ascii_letters + string.digits + " .,")
            weights = _weights(config, printable, seed)
            if exl3:
                weights = trellises.replace_experts(weights, exl3, layers, seed)
            elif nvfp4:
                weights, config["quantization_config"] = quantise_experts(weights, layers), modelopt_config(layers)
            (draft / "config.json").write_text(json.dumps(config, indent=2))
            _save(weights, draft, shards)
            draft.replace(folder)
    except OSError as error:
        raise UserError(f"cannot write {folder}: {error.strerror}") from None
