"""Run the checkpoint commands, edit checkpoints, and implement both formats without the converter's code."""

import contextlib
import io
import json
import re
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from rich.console import Console
from safetensors.torch import load_file, save_file

from rigserve.checkpoint.convert import convert
from rigserve.checkpoint.progress import Limits
from rigserve.cli.main import run_command

INDEX = "model.safetensors.index.json"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
DENSE = (
    r"(self_attn\.(q_a_proj|q_b_proj|kv_a_proj_with_mqa|kv_b_proj|o_proj)|mlp\.(shared_experts\.)?(gate|up|down)_proj)"
)


def convert_quietly(source, target, **limits):
    """Convert a checkpoint, and return what the conversion printed."""
    convert(source, target, Limits(**limits), Console(file=(output := io.StringIO()), soft_wrap=True))
    return output.getvalue()


def checkpoint(*args):
    """Run `rigserve checkpoint` in this process, which has already imported torch."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["rigserve", "checkpoint", *map(str, args)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            run_command()
        except SystemExit as end:
            return SimpleNamespace(status=end.code, out=out.getvalue(), err=err.getvalue())


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def load(folder):
    return {name: tensor for path in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(path).items()}


def shard_of(folder, tensor):
    return folder / json.loads((folder / INDEX).read_text())["weight_map"][tensor]


def store(folder, tensors, shard_for=None):
    """Replace the folder's weights. By default a tensor stays in its shard, and a new one joins the first shard."""
    before = json.loads((folder / INDEX).read_text())["weight_map"]
    index = {name: shard_for(name) if shard_for else before.get(name, min(before.values())) for name in tensors}
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    for path in folder.glob("*.safetensors"):
        path.unlink()
    for shard in set(index.values()):
        save_file({name: tensors[name] for name in index if index[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))


def edit(folder, tensor, change):
    """Replace one tensor with `change(tensor)`. None stands for a tensor that is absent, before or after."""
    tensors = load(folder)
    tensors[tensor] = change(tensors.get(tensor))
    store(folder, {name: each for name, each in tensors.items() if each is not None})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def int8(weight):
    groups = weight.float().view(len(weight), -1, 128)
    scales = groups.abs().amax(-1).clamp(min=1e-8) / 127
    values = ((groups / scales[..., None]).round() + 128).to(torch.uint8).flatten(1)
    return {
        "weight_packed": values.view(torch.int32),
        "weight_scale": scales.bfloat16(),
        "weight_shape": torch.tensor(weight.shape),
    }


def as_hybrid(tensors, layers):
    """Return the tensors that the hybrid format should hold for these source tensors."""
    made = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        inside = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", module)
        if not inside or int(inside[1]) >= layers:
            parts = {part: tensor}
        elif re.fullmatch(DENSE, inside[2]):
            parts = int8(tensor)
        elif ".experts." in module and part in ("weight_scale_2", "input_scale"):
            parts = {f"{part.split('_')[0]}_global_scale": 1 / tensor}
        else:
            parts = {"weight_packed" if ".experts." in module and part == "weight" else part: tensor}
        made |= {f"{module}.{each}": value for each, value in parts.items()}
    return made


def unpacked(folder, target):
    """Write an fp32 copy of a source or a hybrid, which transformers can load."""
    tensors, plain = load(folder), {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if tensor.dtype == torch.uint8:
            values = E2M1[torch.stack([tensor & 15, tensor >> 4], -1).flatten(1).long()]
            values *= tensors.get(f"{module}.weight_scale_2", 1) / tensors.get(f"{module}.weight_global_scale", 1)
        elif tensor.dtype == torch.int32:
            codes = tensor.view(torch.uint8)
            is_int4 = tensors[f"{module}.weight_shape"][1] > codes.shape[1]
            values = torch.stack([codes & 15, codes >> 4], -1).flatten(1) - 8.0 if is_int4 else codes - 128.0
        else:
            plain |= {} if part.startswith(("weight_", "input_", "k_scale", "v_scale")) else {name: tensor.float()}
            continue
        scales = tensors[f"{module}.weight_scale"].float()
        plain[f"{module}.weight"] = values * scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (target / "config.json").write_text(json.dumps(config))
    save_file(plain, target / "model.safetensors", {"format": "pt"})
    return target
