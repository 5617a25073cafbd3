"""Writes a small Qwen3.5, as its checkpoints are laid out."""

import json

import torch
from safetensors.torch import save_file

from rigserve.checkpoint.sample.tokenizer import VOCABULARY, write_tokenizer
from rigserve.placement.models.shards import INDEX

TEXT = {
    **{"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 6},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 4096},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
    **{"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2, "mtp_num_hidden_layers": 1},
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}


def write_qwen(folder, dtype=torch.float32, **sizes):
    """Write a Qwen3.5 with a shard for each layer, and return it as transformers' model.

    Its layers change the hidden state only a little, so that an MTP layer that passes the embedding on is often right.
    """
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    torch.manual_seed(0)
    model = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=TEXT | sizes, vision_config=VISION)).eval()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-3)  # A slow decay makes a token depend on a state from far back.
        elif weight.dim() > 1:
            gain = 0.15 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
            weight.data.normal_(std=1 if "embed_tokens" in name else gain * weight[0].numel() ** -0.5)
    weights = model.to(dtype).float().state_dict()  # The model keeps the weights as they are stored.
    last = "model.language_model.layers.5."
    weights |= {name.replace(last, "mtp.layers.0."): each.clone() for name, each in weights.items() if last in name}
    weights |= {
        f"mtp.{name}.weight": torch.zeros(128) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    weights["mtp.fc.weight"] = torch.eye(128, 256)
    index = {name: f"{'.'.join(name.split('.')[:4]).removesuffix('.weight')}.safetensors" for name in weights}
    for shard in set(index.values()):
        save_file({name: each.to(dtype) for name, each in weights.items() if index[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    model.config.architectures = [type(model).__name__]
    model.config.dtype = model.config.text_config.dtype = dtype
    model.config.save_pretrained(folder)
    write_tokenizer(folder)
    return model
