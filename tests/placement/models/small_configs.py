"""A config for each family with few layers, as vLLM reads it. Its widths are real, since vLLM insists on them."""

from rigserve.placement.models.presets import PRESETS
from tests.placement.examples import LLAMA_CONFIG

_BASE = {
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "eos_token_id": 1,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_QWEN_ROPE = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    }
}
_DEEPSEEK = {
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "num_key_value_heads": 1,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "rope_theta": 10_000,
    "compress_rope_theta": 160_000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65_536},
    "n_routed_experts": 32,
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"}


def _text(preset, layers, **changes):
    config = {key: value for key, value in PRESETS[preset].items() if key != "quantization_config"}
    return _BASE | config | {"num_hidden_layers": layers} | changes


def _multimodal(architecture, text, **outer):
    model_type = text["model_type"].removesuffix("_text")
    return {"architectures": [architecture], "model_type": model_type, "text_config": text, **outer}


def _dspark(layers):
    return {
        "dspark_block_size": 5,
        "dspark_markov_rank": 256,
        "dspark_noise_token_id": 128_799,
        "dspark_target_layer_ids": list(range(layers - 3, layers)),
    }


_V4 = _text("deepseek-v4-flash", 11, **_DEEPSEEK, num_hash_layers=0, architectures=["DeepseekV4ForCausalLM"]) | {
    "compress_ratios": [0, 0, *[4, 128] * 4, 4, 0],
    "quantization_config": _FP8 | {"weight_block_size": [128, 128]},
}
_V41 = _text("deepseek-v4.1-flash", 12, **_DEEPSEEK, **_dspark(12)) | {
    "compress_ratios": [0, 0, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 0, 0, 0],
    "kv_source_layer_ids": [2, 4, 6],
    "index_source_layer_ids": [2, 4, 6, 9],
    "dspark_n_routed_experts": 16,
    "engram_layer_ids": [],  # vLLM needs the real tokenizer to build an Engram table, which has no cache.
    "engram_num_embeddings": [],
}
_FLASH = _text(
    "glm-5.3-flash",
    13,
    n_routed_experts=16,
    mhc=True,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
    indexer_rope_interleave=True,
    mla_use_nope=True,
)
_FLASH["layer_types"] = _FLASH["layer_types"][:13]

SMALL = {
    "mixtral": _BASE
    | LLAMA_CONFIG
    | {
        "num_hidden_layers": 8,
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "glm-5": _text("glm-5.3", 10, n_routed_experts=16, architectures=["GlmMoeDsaForCausalLM"]),
    "glm-5.3-flash": _multimodal("Glm5NextForConditionalGeneration", _FLASH),
    "qwen3-next": _text("qwen3-next-80b", 12, num_experts=16, architectures=["Qwen3NextForCausalLM"]),
    "qwen3.5": _multimodal("Qwen3_5ForConditionalGeneration", _text("qwen3.8-27b", 13, **_QWEN_ROPE)),
    "qwen3.5-moe": _multimodal(
        "Qwen3_5MoeForConditionalGeneration",
        _text("qwen3-next-80b", 8, **_QWEN_ROPE, num_experts=16, model_type="qwen3_5_moe_text"),
    ),
    "qwen3.8-flash-next": _multimodal(
        "Qwen4ExpForConditionalGeneration",
        _text(
            "qwen3.8-flash-next",
            12,
            **_QWEN_ROPE,
            num_experts=16,
            indexer_kv_heads=1,
            output_gate_type="sigmoid",
            ngram_vocab_size_base=1000,
        ),
    ),
    "deepseek-v4": _V4,
    "deepseek-v4-dspark": _V4 | _dspark(11),
    "deepseek-v4.1": _multimodal(
        "DeepseekV41ForCausalLM", _V41, quantization_config=_FP8 | {"weight_block_size": [32, 32]}
    ),
}
