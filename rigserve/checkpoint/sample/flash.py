"""Describe a small GLM-5.3-Flash, whose text model lies under `model.language_model.` as in the published builds.

The sample has no vision tower. Its config names a tiny one, which serving never builds.
"""

import re
from collections.abc import Iterator
from typing import Any

from rigserve.checkpoint.sample.tokenizer import VOCABULARY
from rigserve.placement.models.family import ModelFamily

_TINY = {
    **{"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 256, "q_lora_rank": 128},
    **{"num_attention_heads": 4, "qk_nope_head_dim": 64, "v_head_dim": 64, "index_n_heads": 16, "index_topk": 128},
    **{"linear_num_heads": 4, "linear_head_dim": 32},
}
_REAL_ATTENTION = {
    **{"hidden_size": 1024, "intermediate_size": 1024, "moe_intermediate_size": 256, "q_lora_rank": 1536},
    **{"num_attention_heads": 64, "qk_nope_head_dim": 256, "v_head_dim": 256, "index_n_heads": 32, "index_topk": 2048},
    **{"linear_num_heads": 64, "linear_head_dim": 128},
}
MEANS = {"dt_bias": -5.0, "A_log": 0.0}
"""These vectors are drawn around other values than one. A slow decay makes a token depend on a state from far back."""


def sample_config(layers: int, real_attention: bool) -> dict[str, Any]:
    """Return the sample's config. Every second layer has sparse attention, counted back from the last."""
    sizes = _REAL_ATTENTION if real_attention else _TINY
    kinds = ("linear_attention", "deepseek_sparse_attention")
    text = sizes | {
        **{"model_type": "glm5_next_text", "dtype": "bfloat16", "vocab_size": VOCABULARY, "hidden_act": "silu"},
        **{"max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "tie_word_embeddings": False},
        **{"num_hidden_layers": layers, "num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True},
        "layer_types": [kinds[(layers - layer) % 2] for layer in range(layers)],
        **{"first_k_dense_replace": 1, "mlp_layer_types": ["dense"] + ["sparse"] * (layers - 1)},
        **{"num_key_value_heads": sizes["num_attention_heads"], "kv_lora_rank": 512, "qk_rope_head_dim": 0},
        **{"mla_use_nope": True, "index_head_dim": 128, "index_kpool": 4, "indexer_rope_interleave": True},
        **{"mhc": True, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "swiglu_limit": 10.0},
        **{"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
        **{"topk_method": "noaux_tc", "scoring_func": "sigmoid", "norm_topk_prob": True, "routed_scaling_factor": 2.5},
        "moe_router_dtype": "float32",
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    return {
        "architectures": ["Glm5NextForConditionalGeneration"],
        "model_type": "glm5_next",
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": vision | {"out_hidden_size": sizes["hidden_size"]},
    }


def layer_tensors(family: ModelFamily) -> Iterator[tuple[str, tuple[int, ...], float]]:
    """Yield the name, shape and gain of every layer's tensors, under their standard names."""
    small = 0.5 / family.num_hidden_layers**0.5
    gains = {r"experts\.\d+\.down_proj": small / 4, "o_proj|down_proj": small, "q_b_proj": 2.5, r"(\.|n_)bias": 0.02}
    for layer in range(family.num_hidden_layers + 1):
        shapes = family.plain_tensors(layer)
        for name, rows, columns, role, *_ in family.linears(layer):
            experts = range(family.experts if role == "experts" else name not in shapes)
            shapes |= {f"{name.replace('.0.', f'.{expert}.')}.weight": (rows, columns) for expert in experts}
        for name, shape in shapes.items():
            gain = next((gain for pattern, gain in gains.items() if re.search(pattern, name)), 1)
            yield f"model.layers.{layer}.{name}", shape, gain
