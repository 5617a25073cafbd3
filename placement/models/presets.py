"""Models that can be planned by name, without their files.

The dimensions are those in zai-org/GLM-5.2's config.json, which GLM-5.3 shares. The format is the hybrid one of
cebeuq/glm53-cmp170hx-recipe: NVFP4 routed experts, INT8 attention and other MLPs, and BF16 for the rest.
`glm-5.2-exl3` is brandonmusic/GLM-5.2-EXL3-TR3-3.0bpw, from a public report on its headers.
"""

from typing import Any

from rigserve.placement.models import exl3

GLM_5: dict[str, Any] = {
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 78,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 1_048_576,
    "vocab_size": 154_880,
    "hidden_size": 6144,
    "intermediate_size": 12_288,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
}

HYBRID: dict[str, Any] = {
    "quant_method": "compressed-tensors",
    "config_groups": {
        "experts": {"targets": ["experts"], "weights": {"type": "float", "num_bits": 4, "group_size": 16}},
        "others": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 8, "group_size": 128}},
    },
    "ignore": ["lm_head", "indexer", "model.layers.78"],
}

PRESETS = dict.fromkeys(("glm-5.3", "glm-5.2"), GLM_5 | {"quantization_config": HYBRID}) | {
    "glm-5.2-exl3": GLM_5 | {exl3.KEY: {"format": "exl3-trellis", "tp": 4}}
}
