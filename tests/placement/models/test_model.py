import json

import pytest

from rigserve.common.errors import UserError
from rigserve.placement.models.config import shape_from_config, shape_from_folder
from rigserve.placement.models.families.glm5 import GLM_5
from tests.placement.examples import GLM, LLAMA, LLAMA_CONFIG

DEEPSEEK = GLM_5 | {
    "model_type": "deepseek_v32",
    "num_hidden_layers": 61,
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "index_n_heads": 64,
    "index_topk_freq": 1,
}


def test_the_hybrid_checkpoint_has_its_published_size():
    assert GLM.checkpoint_bytes == pytest.approx(448_740_929_607, rel=5e-4)
    assert [index for index, layer in enumerate(GLM.blocks) if layer.indexer] == [0, 1, 2, *range(6, 78, 4)]
    assert [GLM.kv_bytes_per_token(cache) for cache in ("bf16", "int8")] == [78 * row + 21 * 132 for row in (1152, 656)]


@pytest.mark.parametrize("sidecar", [False, True])
def test_the_nvfp4_checkpoint_has_its_published_size(tmp_path, sidecar):
    kept = ["lm_head", "model.layers.[012].*", "*.self_attn*", "*.shared_experts*", "model.layers.78*"]
    block = {"quant_algo": "NVFP4", "exclude_modules": kept}
    (tmp_path / "config.json").write_text(json.dumps(GLM_5 if sidecar else GLM_5 | {"quantization_config": block}))
    if sidecar:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": block}))
    assert shape_from_folder(tmp_path).checkpoint_bytes / 2**30 == pytest.approx(432.9, abs=0.1)


def test_parameter_counts():
    assert shape_from_config(GLM_5).checkpoint_bytes / 2 == pytest.approx(753.3e9, rel=1e-3)
    assert LLAMA.checkpoint_bytes / 2 == pytest.approx(8.03e9, rel=1e-3)
    assert [LLAMA.family.row_bytes(tp) for tp in (1, 8, 16)] == [4096, 512, 512]


def test_deepseek_in_fp8_takes_about_a_byte_a_parameter():
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    shape = shape_from_config(DEEPSEEK | {"num_nextn_predict_layers": 0, "quantization_config": fp8})
    assert shape.checkpoint_bytes == pytest.approx(671e9, rel=0.006)
    assert all(layer.indexer for layer in shape.blocks)


def test_listed_indexer_types_win_over_the_frequency():
    shape = shape_from_config(GLM_5 | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]})
    assert [layer.indexer for layer in shape.blocks] == [True, False, True]
    assert shape.mtp.indexer


def write_shard(path, sizes):
    header = {name: {"dtype": "U8", "shape": [size], "data_offsets": [0, size]} for name, size in sizes.items()}
    data = json.dumps(header | {"__metadata__": {}}).encode()
    path.write_bytes(len(data).to_bytes(8, "little") + data)


def test_headers_win_for_the_modules_that_a_folder_holds(tmp_path):
    config = GLM_5 | {"num_hidden_layers": 2, "first_k_dense_replace": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    names = [f"mlp.experts.{expert}.{part}_proj" for expert in (7, 8) for part in ("gate", "up", "down")]
    tensors = {
        f"{name}.{kind}": size for name in names for kind, size in (("weight_packed", 900), ("weight_scale", 100))
    }
    write_shard(tmp_path / "a.safetensors", {f"model.layers.0.{name}": size for name, size in tensors.items()})
    shape = shape_from_folder(tmp_path)
    assert shape.blocks[0].nbytes.experts == 256 * 3 * 1000
    assert (shape.blocks[1], shape.mtp_layers) == (shape_from_config(config).blocks[1], 1)

    write_shard(tmp_path / "b.safetensors", {f"model.layers.1.{name}": size for name, size in tensors.items()})
    assert shape_from_folder(tmp_path).mtp_layers == 0, "every layer is there, and the MTP layer is not"

    (tmp_path / "b.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match="LFS pointer"):
        shape_from_folder(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "JSON object"),
        ('{"model_type": "gpt2", "n_layer": 12}', "architecture 'gpt2'"),
        ('{"model_type": "llama", "n_layer": 12}', "has no 'num_hidden_layers'"),
        (json.dumps(LLAMA_CONFIG | {"num_hidden_layers": 10**9}), "less than or equal to 256"),
        (json.dumps(LLAMA_CONFIG | {"quantization_config": {"quant_method": "exl9"}}), "'exl9' weights is not known"),
        (json.dumps(LLAMA_CONFIG | {"quantization_config": {"config_groups": {"a": 1}}}), "malformed"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_configs(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=message):
        shape_from_folder(tmp_path)
