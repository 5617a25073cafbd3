"""Write a small random GLM with an MTP layer, for tests and for trying a rig before a 400 GiB download.

The model generates nonsense. Its weights are scaled so that attention affects the output, yet the last token matters
enough that the MTP layer's draft tokens are often accepted.
"""

import json
import os
import re
import string
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from rigserve.checkpoint.sample import flash, int4, trellises
from rigserve.checkpoint.sample.nvfp4 import modelopt_config, quantise_experts
from rigserve.checkpoint.sample.tokenizer import VOCABULARY, write_tokenizer
from rigserve.common.errors import UserError, file_errors
from rigserve.common.unicode import well_formed
from rigserve.placement.models.exl3 import Exl3
from rigserve.placement.models.families.glm5_flash import Glm5Flash
from rigserve.placement.models.recognise import family_of
from rigserve.placement.models.shards import CONFIG, INDEX, layer_of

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
_SORT_AS_LAYER = {"model.embed_tokens.weight": -1, "model.norm.weight": 1000, "lm_head.weight": 1000}
"""These tensors belong to no layer. The numbers sort them before or after the layers."""

RandomTensor = tuple[str, tuple[int, ...], float]
"""This gives a tensor's name, shape and gain. The gain is the magnitude of its outputs for inputs of magnitude one."""


def sample_config(layers: int, real_attention: bool) -> dict[str, Any]:
    """Return the sample's config. `real_attention` selects GLM-5's head count and top-k, which vLLM's kernels need."""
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


def _layer_tensors(config: dict[str, Any]) -> Iterator[RandomTensor]:
    """Yield every layer's random tensors, in the shapes that the planner and the schema give them."""
    gain, family = 0.5 / config["num_hidden_layers"] ** 0.5, family_of(config)
    # Weights are drawn in this order, so changing it changes the sample that a seed gives.
    gains = {
        "input_layernorm.weight": 1,
        "post_attention_layernorm.weight": 1,
        "self_attn.q_a_proj.weight": 1,
        "self_attn.q_a_layernorm.weight": 1,
        "self_attn.q_b_proj.weight": 2.5,
        "self_attn.kv_a_proj_with_mqa.weight": 1,
        "self_attn.kv_a_layernorm.weight": 1,
        "self_attn.kv_b_proj.weight": 1,
        "self_attn.o_proj.weight": 2 * gain,
        **{f"self_attn.indexer.{name}.weight": 1 for name in ("wq_b", "wk", "weights_proj", "k_norm")},
        "self_attn.indexer.k_norm.bias": 0.05,
        "mlp.gate.weight": 1,
        "mlp.gate.e_score_correction_bias": 0.01,
    }
    experts = {f"mlp.experts.{expert}": gain / 4 for expert in range(family.experts)}
    for mlp, down in {"mlp": gain, "mlp.shared_experts": gain, **experts}.items():
        gains |= {f"{mlp}.gate_proj.weight": 1, f"{mlp}.up_proj.weight": 1, f"{mlp}.down_proj.weight": down}
    for layer in range(family.num_hidden_layers + 1):
        shapes: dict[str, tuple[int, ...]] = {name: (length,) for name, length in family.vectors(layer).items()}
        shapes |= {f"{each.name}.weight": (each.rows, each.columns) for each in family.linears(layer)}
        for name in gains:
            if shape := shapes.get(re.sub(r"\d+", "0", name)):  # Expert 0 stands for all the experts.
                yield f"model.layers.{layer}.{name}", shape, gains[name]


def _weights(config: dict[str, Any], printable: list[int], seed: int) -> dict[str, torch.Tensor]:
    """Draw all the weights. The head's rows are zero except for the `printable` tokens."""
    family = family_of(config)
    hidden, layers = family.hidden_size, family.num_hidden_layers
    mtp = f"model.layers.{layers}"
    tensors: list[RandomTensor] = [
        ("model.embed_tokens.weight", (VOCABULARY, hidden), hidden**0.5),
        ("model.norm.weight", (hidden,), 1),
        ("lm_head.weight", (VOCABULARY, hidden), 3),
        *((f"{mtp}.{norm}.weight", (hidden,), 1) for norm in ("enorm", "hnorm", "shared_head.norm")),
        *(flash.layer_tensors(family) if isinstance(family, Glm5Flash) else _layer_tensors(config)),
    ]
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, shape, gain in tensors:
        noise = torch.randn(shape, generator=generator)
        if len(shape) > 1:
            weights[name] = noise * gain / shape[-1] ** 0.5
        elif (part := name.rpartition(".")[2]) in flash.MEANS:
            weights[name] = flash.MEANS[part] + noise / 10
        else:
            weights[name] = noise * gain if name.endswith("bias") else gain + noise / 10
    # The MTP layer drafts mostly from the next token's embedding, and a little from the target model's hidden state.
    weights[f"{mtp}.eh_proj.weight"] = torch.cat([torch.eye(hidden) * 2, torch.eye(hidden) / 20], 1)
    weights["lm_head.weight"] *= torch.isin(torch.arange(VOCABULARY), torch.tensor(printable))[:, None]
    return {name: tensor if "correction" in name else tensor.bfloat16() for name, tensor in weights.items()}


def _save(standard: dict[str, torch.Tensor], folder: Path, shards: int, prefix: str) -> None:
    """Save the weights in shards, with `prefix` in place of `model.`.

    The shards are cut by size alone, so a layer, or a weight and its scales, may span two.
    """
    order = sorted(standard, key=lambda name: layer if (layer := layer_of(name)) is not None else _SORT_AS_LAYER[name])
    weights = {re.sub(r"^model\.", prefix, name): standard[name] for name in order}
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    total, position, parts = sum(tensor.nbytes for tensor in weights.values()), 0, defaultdict(list)
    for name in weights:
        parts[position * shards // total].append(name)
        position += weights[name].nbytes
    index: dict[str, str] = {}
    for number, part in enumerate(parts.values(), 1):
        shard = f"model-{number:05}-of-{len(parts):05}.safetensors"
        save_file({name: weights[name] for name in part}, folder / shard, {"format": "pt"})
        index |= dict.fromkeys(part, shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": index}, indent=2))


@contextmanager
def _rust_errors() -> Iterator[None]:
    """Raise OSError for a failed write in safetensors or tokenizers, which give its number only in their message."""
    try:
        yield
    except Exception as error:
        if found := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
        raise


def write_sample(
    folder: Path,
    layers: int,
    real_attention: bool,
    seed: int,
    nvfp4: bool = False,
    shards: int = 1,
    exl3: Exl3 | None = None,
    *,
    as_flash: bool = False,
    as_int4: bool = False,
) -> None:
    """Write a sample into a new or empty folder. The folder appears complete or not at all."""
    with file_errors("write", folder), _rust_errors():
        folder = folder.resolve()
        if well_formed(str(folder)) != str(folder):
            raise UserError(f"the path {folder} is not UTF-8, which tokenizers needs; name another folder")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".rigserve-") as scratch:
            staging = Path(scratch, "model")
            tokenizer = write_tokenizer(staging)
            token_ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
            config = (flash.sample_config if as_flash else sample_config)(layers, real_attention)
            config.get("text_config", config).update(token_ids)
            prefix = "model.language_model." if as_flash else "model."
            if exl3:
                config |= trellises.config_for(exl3, config["moe_intermediate_size"])
            (staging / "generation_config.json").write_text(json.dumps(token_ids))
            printable = tokenizer.encode(string.ascii_letters + string.digits + " .,")
            weights = _weights(config, printable, seed)
            if exl3:
                weights = trellises.replace_experts(weights, exl3, layers, seed)
            elif nvfp4:
                weights = quantise_experts(weights, layers)
                config["quantization_config"] = modelopt_config(layers, prefix)
            elif as_int4:
                weights = int4.quantise_experts(weights, layers)
                config["quantization_config"] = int4.int4_config(layers)
            (staging / CONFIG).write_text(json.dumps(config, indent=2))
            _save(weights, staging, shards, prefix)
            staging.replace(folder)
