"""Each family gives its models' published sizes, and a config that no family describes gets no figure."""

import json

import pytest

from rigserve.common.errors import UnknownModelError, UserError
from rigserve.placement.models.config import shape_from_config, shape_from_folder
from rigserve.placement.models.families import all_families
from rigserve.placement.models.families.glm5 import GLM_5, Glm5
from rigserve.placement.models.families.plain import Plain
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.models.shards import INDEX, Shards, shard_faults
from rigserve.placement.plan import Layout, Stage
from tests.placement.examples import LLAMA, LLAMA_CONFIG
from tests.placement.models.small_configs import SMALL
from tests.placement.models.test_model import write_shard


@pytest.mark.parametrize(
    ("preset", "parameters", "cache", "token_bytes"),
    [
        ("glm-5.3-flash", 313.3e9, "bf16", 11 * (512 * 2 + 132 / 4)),
        ("glm-5.3-flash", 313.3e9, "fp8", 11 * (528 + 132 / 4)),
        ("qwen3-next-80b", 79.67e9, "bf16", 12 * 2 * 2 * 256 * 2),
        ("qwen3.8-27b", 26.90e9, "bf16", 16 * 2 * 4 * 256 * 2),
        ("qwen3.8-flash-next", 176.9e9, "bf16", 12 * (2 * 2 * 256 * 2 + 128 * 2 / 4)),
        ("deepseek-v4-flash", 284.3e9, "fp8", 21 * (584 + 132) / 4 + 20 * 584 / 128),
        ("deepseek-v4.1-flash", 552e9, "nvfp4", (288 + 68) * 2.5),
        ("deepseek-v4.1-flash", 552e9, "fp8", (584 + 132) * 2.5),
    ],
)
def test_parameters_and_cache_bytes(preset, parameters, cache, token_bytes):
    shape = shape_from_config(PRESETS[preset])
    assert (shape.parameters, shape.kv_bytes_per_token(cache)) == (pytest.approx(parameters, rel=1e-3), token_bytes)


@pytest.mark.parametrize(
    ("preset", "block", "gib"),
    [
        ("glm-5.3-flash", PRESETS["glm-5.3-flash"]["quantization_config"], 177.7 - 1.05),
        (
            "glm-5.3-flash",
            {"quant_algo": "NVFP4", "exclude_modules": ["model.language_model.layers.*.self_attn*", "shared_experts"]},
            190.4 - 1.05,
        ),
    ],
)
def test_a_quantised_build_has_its_published_size_less_the_vision_tower(preset, block, gib):
    shape = shape_from_config(PRESETS[preset] | {"quantization_config": block})
    assert shape.checkpoint_bytes / 2**30 == pytest.approx(gib, rel=0.005)


def test_no_two_families_share_a_name_a_model_type_or_a_preset():
    for claims in (lambda f: [f.NAME], lambda f: f.MODEL_TYPES, lambda f: f.PRESETS):
        names = [name for family in all_families() for name in claims(family)]
        assert len(names) == len(set(names)) >= 7


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (LLAMA_CONFIG | {"model_type": "nemotron_h"}, "'nemotron_h'"),
        (LLAMA_CONFIG | {"architectures": ["DeciLMForCausalLM"]}, "'DeciLMForCausalLM'"),
        ({"model_type": "llama4", "text_config": LLAMA_CONFIG | {"model_type": "llama4_text"}}, "inside 'llama4'"),
        (LLAMA_CONFIG | {"sliding_window": 4096}, "sliding_window"),
        (LLAMA_CONFIG | {"model_type": "mistral"}, "sliding_window is 4096"),
        (LLAMA_CONFIG | {"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": True}, "sliding_window"),
        (LLAMA_CONFIG | {"layer_types": ["sliding_attention"] * 32}, "layer_types"),
        (LLAMA_CONFIG | {"attention_chunk_size": 8192}, "attention_chunk_size"),
        (LLAMA_CONFIG | {"kv_lora_rank": 512}, "kv_lora_rank"),
        (LLAMA_CONFIG | {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        (LLAMA_CONFIG | {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
        (GLM_5 | {"index_kpool": 4}, "index_kpool"),
        (GLM_5 | {"layer_types": ["linear_attention"] * 78}, "layer_types"),
        (PRESETS["glm-5.3-flash"] | {"indexer_types": ["shared"] * 45}, "indexer_types"),
        (PRESETS["qwen3.8-27b"] | {"ple_layer_ids": [2]}, "ple_layer_ids"),
        (PRESETS["qwen3.8-27b"] | {"full_attention_interval": 1}, "layer_types"),
        (PRESETS["deepseek-v4-flash"] | {"compress_ratios": [16] * 43}, "compress_ratios"),
        (PRESETS["deepseek-v4-flash"] | {"head_dim": 256}, "head_dim"),
        (PRESETS["deepseek-v4.1-flash"] | {"kv_source_layer_ids": [0]}, "kv_source_layer_ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_architecture_or_a_key_that_changes_the_shape_is_refused_by_name(config, named):
    with pytest.raises(UnknownModelError, match=named):
        shape_from_config(config)


@pytest.mark.parametrize(
    "keys",
    [
        {"model_type": "mistral", "sliding_window": None, "architectures": ["MistralForCausalLM"]},
        {"model_type": "qwen2", "sliding_window": 32_768, "use_sliding_window": False, "max_window_layers": 28},
        {"model_type": "phi3", "sliding_window": 262_144, "original_max_position_embeddings": 4096},
        {"layer_types": ["full_attention"] * 32, "mlp_bias": False, "pretraining_tp": 1, "is_llama_config": True},
        {"unsloth_fixed": True, "_attn_implementation_autoset": True, "layer_norm_eps": 1e-5, "hidden_dropout": 0.1},
    ],
)
def test_keys_that_change_nothing_pass(keys):
    assert shape_from_config(LLAMA_CONFIG | keys).blocks == LLAMA.blocks


def test_deepseek_v4_is_the_same_as_transformers_saves_it():
    config, kinds = PRESETS["deepseek-v4-flash"], {0: "sliding_attention", 4: "compressed_sparse_attention"}
    kinds[128] = "heavily_compressed_attention"
    saved = {key: value for key, value in config.items() if key != "compress_ratios"} | {
        "layer_types": [kinds[ratio] for ratio in config["compress_ratios"]],
        "compress_rates": {kinds[4]: 4, kinds[128]: 128},
        "mlp_layer_types": ["hash_moe"] * 3 + ["moe"] * 40,
    }
    assert shape_from_config(saved).blocks == shape_from_config(config).blocks


@pytest.mark.parametrize(
    ("model", "first", "second", "drafter"),
    [
        (
            "qwen3.5",
            ["model.language_model.embed_tokens", "model.language_model.layers.3.mlp.up_proj"],
            ["model.language_model.layers.4.mlp.up_proj", "model.language_model.norm", "lm_head"],
            ["mtp.fc", "mtp.layers.0.mlp.up_proj"],
        ),
        ("deepseek-v4", ["embed", "layers.3.attn.wkv"], ["layers.4.attn.wkv", "norm", "head"], ["mtp.0.attn.wkv"]),
    ],
)
def test_shards_go_to_stages_by_the_familys_own_names(tmp_path, model, first, second, drafter):
    shape, modules = shape_from_config(SMALL[model]), first + second + drafter
    (tmp_path / "config.json").write_text(json.dumps(SMALL[model]))
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {f"{m}.weight": f"{m}.safetensors" for m in modules}}))
    stages = [Stage(gpu="any", layers=count) for count in (4, shape.layers - 4)]
    layout = Layout(family=shape.family.NAME, tp=1, stages=stages, context=64)

    def modules_of(stage, **changes):
        shards = Shards(tmp_path, layout.model_copy(update=changes)).of_stages([stage])
        return {shard.removesuffix(".safetensors") for shard in shards}

    assert (modules_of(0, mtp=1), modules_of(1)) == (set(first), set(second))
    assert modules_of(1, mtp=1) == {*second, *drafter, first[0]}
    (fault,) = shard_faults(str(tmp_path), layout.model_copy(update={"family": "glm-5"}), [0])
    assert f"family 'glm-5', and {tmp_path / 'config.json'} describes one of {shape.family.NAME!r}" in fault


def test_a_folders_own_sizes_and_its_lack_of_a_drafter_are_read_under_the_familys_names(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL["qwen3.5"]))
    from_config = shape_from_folder(tmp_path)
    name = "model.language_model.layers.{}.mlp.up_proj.weight"
    write_shard(tmp_path / "a.safetensors", {name.format(layer): 1000 for layer in range(from_config.layers)})
    stored = shape_from_folder(tmp_path)
    assert from_config.blocks[0].nbytes.split - stored.blocks[0].nbytes.split == 2 * 17_408 * 5120 - 1000
    assert (from_config.mtp_layers, stored.mtp_layers) == (1, 0)
    write_shard(tmp_path / "b.safetensors", {"mtp.fc.weight": 1000})
    assert shape_from_folder(tmp_path).mtp_layers == 1


@pytest.mark.parametrize("junk", [None, -1, 0, 2**80, 1.5, "x", [], [0], [-1], {}, {"a": []}, True])
def test_any_value_under_any_key_gives_a_shape_or_a_message(junk):
    for config in SMALL.values():
        text = config.get("text_config", config)
        for key in text:
            try:
                shape = shape_from_config(text | {key: junk})
            except UserError as error:
                assert "config.json" in str(error)
            else:
                assert shape.kv_bytes_per_token(shape.family.cache_formats(120)[0]) >= 0


@pytest.mark.long
def test_every_plain_and_latent_type_has_transformers_parameters():
    import torch
    from transformers import CONFIG_MAPPING, AutoModel

    ratios = {}
    for model_type in (name for name in (*Plain.MODEL_TYPES, *Glm5.MODEL_TYPES) if name in CONFIG_MAPPING):
        config = CONFIG_MAPPING[model_type]().get_text_config()
        shape = shape_from_config(config.to_diff_dict() | {"sliding_window": None})
        with torch.device("meta"):
            theirs = sum(weight.numel() for weight in AutoModel.from_config(config).parameters())
        head = shape.hidden * shape.family.vocab_size * (not shape.family.tie_word_embeddings)
        ratios[model_type] = shape.parameters / (theirs + head)
    assert len(ratios) > 35
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), rel=0.002)
