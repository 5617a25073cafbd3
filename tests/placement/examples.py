"""Hosts and models for tests."""

from collections.abc import Sequence
from pathlib import Path

from rigserve.placement.hardware.rig import Host
from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.families.glm5 import GLM_5
from rigserve.placement.models.presets import PRESETS

RIGS = Path(__file__).parents[2] / "ray_configs/rigs"

LLAMA_CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
}
LLAMA = shape_from_config(LLAMA_CONFIG)
GLM = shape_from_config(PRESETS["glm-5.3"])


def short_glm(layers: int):
    """GLM-5's layers in BF16, with few enough experts that two or three fill a 24 GB card."""
    return shape_from_config(
        GLM_5
        | {"num_hidden_layers": layers, "n_routed_experts": 48, "first_k_dense_replace": 1}
        | {"index_topk_freq": 2, "index_skip_topk_offset": 1}
    )


def wired(name: str, places: Sequence[str], gpu: object = "cmp-170hx", **keys: object) -> Host:
    """Each card's place is a socket letter and a switch digit, like `a0`."""

    def link(a: int, b: int) -> str:
        return "X" if a == b else "PIX" if places[a] == places[b] else "NODE" if places[a][0] == places[b][0] else "SYS"

    links = [[link(a, b) for b in range(len(places))] for a in range(len(places))]
    return Host.model_validate({"name": name, "gpu": gpu, "topology": {"links": links}, **keys})


def meshed(name: str, gpus: int, nvlinks: dict[tuple[int, int], int], gpu: str = "a100") -> Host:
    lanes = nvlinks | {(b, a): count for (a, b), count in nvlinks.items()}
    links = [
        ["X" if a == b else f"NV{lanes[a, b]}" if (a, b) in lanes else "SYS" for b in range(gpus)] for a in range(gpus)
    ]
    return Host.model_validate({"name": name, "gpu": gpu, "topology": {"links": links}})


def dflash_config(hidden, vocabulary, target_layers, **changes):
    """Return the config of a DFlash2 drafter with sliding windows, in the keys that vLLM reads."""
    own = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 16, "selector_top_k": 4, "mask_token_id": 0}
    return {
        **{"architectures": ["DFlash2DraftModel"], "model_type": "qwen3", "hidden_act": "silu", "dtype": "bfloat16"},
        **{"hidden_size": hidden, "vocab_size": vocabulary, "intermediate_size": 2 * hidden, "num_hidden_layers": 2},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 65536},
        **{"layer_types": ["sliding_attention"] * 2, "sliding_window": 128, "use_sliding_window": True},
        **{"rms_norm_eps": 1e-6, "is_causal": False, "dflash_config": own | {"target_layer_ids": target_layers}},
        **changes,
    }
