"""Writes a small GLM-5.3-Flash, as its checkpoints are laid out."""

import json

import torch
from safetensors.torch import load_file, save_file

from rigserve.checkpoint.sample.tokenizer import VOCABULARY, write_tokenizer
from rigserve.placement.models.shards import INDEX
from tests.oracle import round_index_scores
from tests.placement.examples import dflash_config

LAYERS, TOP_K = 6, 64
TEXT = {
    **{"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": LAYERS},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "max_position_embeddings": 4096},
    **{"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 32, "qk_rope_head_dim": 0, "v_head_dim": 32},
    **{"index_n_heads": 16, "index_head_dim": 128, "index_topk": TOP_K, "index_kpool": 4},
    **{"linear_num_heads": 4, "linear_head_dim": 32, "layer_types": ["linear_attention", "indexed_attention"] * 3},
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "swiglu_limit": 1.5},
    **{"mlp_layer_types": ["dense", *["sparse"] * 5], "pad_token_id": None, "eos_token_id": None},
    # transformers passes these on to vLLM, as the published config has them.
    **{"mhc": True, "mla_use_nope": True, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    **{"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True, "indexer_rope_interleave": True},
    "moe_router_dtype": "float32",
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
_LAYER = "model.language_model.layers.{}."


def _randomise(model):
    """The layers change the hidden state only a little, so that an MTP layer that passes it on is often right."""
    for name, weight in model.state_dict().items():
        if name.endswith("dt_bias"):
            weight.normal_(-5, 0.5)  # A slow decay makes a token depend on a state from far back.
        elif name.endswith(("A_log", "e_score_correction_bias", "k_norm.bias")):
            weight.normal_(std=0.1)
        elif name.endswith(("hc.base", "_ape", "embed_tokens.weight")):
            weight.normal_()
        elif weight.dim() == 1:
            weight.uniform_(0.7, 1.3)
        else:
            gain = 0.1 if name.endswith(("o_proj.weight", "down_proj.weight", "down_proj")) else 1
            weight.normal_(std=(2 if "q_b_proj" in name else gain) * weight.shape[-1] ** -0.5)
        weight.copy_(weight.bfloat16())  # vLLM holds some weights in BF16 whatever the model's dtype.


def write_flash(folder):
    """Write a Flash with a shard for each layer, and return it as transformers' model."""
    from transformers import Glm5NextConfig, Glm5NextForConditionalGeneration

    torch.manual_seed(0)
    model = Glm5NextForConditionalGeneration(Glm5NextConfig(text_config=TEXT, vision_config=VISION)).eval()
    _randomise(model)
    model.save_pretrained(folder)  # This gives the tensors their published names.
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    last, drafter = _LAYER.format(LAYERS - 1), _LAYER.format(LAYERS)
    copied = {name: each for name, each in weights.items() if last in name and ".hc_" not in name}
    weights |= {name.replace(last, drafter): each.clone() for name, each in copied.items()}
    weights |= {f"{drafter}{name}.weight": torch.ones(128) for name in ("enorm", "hnorm", "shared_head.norm")}
    weights[f"{drafter}eh_proj.weight"] = torch.eye(128, 256)
    index = {name: f"{'.'.join(name.split('.')[:4]).removesuffix('.weight')}.safetensors" for name in weights}
    for shard in set(index.values()):
        save_file({name: each for name, each in weights.items() if index[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    write_tokenizer(folder)
    return round_index_scores(model)


def write_dflash(folder, target_layers):
    """Write a DFlash2 drafter with random weights for the model of `write_flash`."""
    config, hidden = dflash_config(128, VOCABULARY, target_layers), 128
    layer = {
        **{f"self_attn.{name}_proj.weight": (rows, hidden) for name, rows in (("q", 256), ("k", 128), ("v", 128))},
        **{
            "self_attn.o_proj.weight": (hidden, 256),
            "self_attn.q_norm.weight": (64,),
            "self_attn.k_norm.weight": (64,),
        },
        **{f"mlp.{name}_proj.weight": (256, hidden) for name in ("gate", "up")},
        **{"mlp.down_proj.weight": (hidden, 256)},
        **{f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")},
        **{f"{name}_conv.base_kernel": (2, 2, hidden) for name in ("attention", "mlp")},
        **{f"{name}_conv.kernel_projection.weight": (32, hidden) for name in ("attention", "mlp")},
    }
    shapes = {f"layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()} | {
        **{
            "fc.weight": (hidden, hidden * len(target_layers)),
            "hidden_norm.weight": (hidden,),
            "norm.weight": (hidden,),
        },
        **{f"candidate_selector.{name}_codebook": (VOCABULARY, 16) for name in ("predecessor", "successor")},
        "candidate_selector.hidden_projection.weight": (16, hidden),
    }
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) / shape[-1] ** 0.5 + (len(shape) == 1) for name, shape in shapes.items()}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
