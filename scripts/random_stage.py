"""Write a random checkpoint in the hybrid format that is as large as one TP2 rank's share of a stage of GLM-5.3."""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from rigserve.bench.stage.config import stage_config
from rigserve.checkpoint.folder import CheckpointFolder
from rigserve.checkpoint.hybrid import DTYPES, quantization_config
from rigserve.checkpoint.sample.tokenizer import VOCABULARY, write_tokenizer
from rigserve.checkpoint.schema import Module, Schema, parts_of
from rigserve.placement.models.shards import CONFIG, INDEX, layer_of

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_WRITERS = 3


def _values(module: Module, part: str, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Draw one tensor. Layers add little to the embedding, so tokens stay distinct and activations finite."""
    if part == "weight_shape":
        return torch.tensor([module.rows, module.columns])
    tensor = torch.empty(shape, dtype=DTYPES[dtype], device=_DEVICE)
    if part == "weight_packed":
        tensor.view(torch.uint8).random_(256)
    elif part == "weight":
        tensor.normal_(0, 1 if "embed_tokens" in module.name else 0.5 * module.columns**-0.5)
    else:
        tensor.fill_({"F32": 1000, "F8_E4M3": 1}.get(dtype, 5e-5))  # Weights are divided by the global scale.
    return tensor.cpu()


def write_stage(folder: Path, layers: int, **sizes: int) -> None:
    """Write the layers, an MTP layer and a small vocabulary. `sizes` replace entries of the config."""
    write_tokenizer(folder)
    config = stage_config(layers) | sizes
    config |= {"vocab_size": VOCABULARY, "quantization_config": quantization_config(layers, 1)}
    (folder / CONFIG).write_text(json.dumps(config))
    (folder / INDEX).write_text(json.dumps({"weight_map": {f"model.layers.{layers}.enorm.weight": "none.safetensors"}}))
    schema = Schema(CheckpointFolder(folder))
    modules = defaultdict(list)
    for module in schema.modules.values():
        modules[layer_of(module.name)].append(module)

    def write_shard(layer: int | None) -> dict[str, str]:
        plain = ((name, shape) for name, shape in schema.plain_tensors() if layer_of(name) == layer)
        tensors = {name: torch.full(shape, float("bias" not in name)).bfloat16() for name, shape in plain}
        for module in modules[layer]:
            for part, spec in parts_of(module, module.hybrid).items():
                if not spec.optional:
                    tensors[f"{module.name}.{part}"] = _values(module, part, spec.dtypes[0], spec.shapes[-1])
        save_file(tensors, folder / (shard := f"model-{layer}.safetensors"), {"format": "pt"})
        return dict.fromkeys(tensors, shard)

    with ThreadPoolExecutor(_WRITERS) as pool:
        index = {name: shard for written in pool.map(write_shard, modules) for name, shard in written.items()}
    (folder / INDEX).write_text(json.dumps({"weight_map": index}))
