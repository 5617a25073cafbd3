"""What transformers computes for a model, in fp32."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rigserve.patches.kernels.experts.exl3.reference import reconstruct


def _as_e4m3(vectors, dim):
    scales = (vectors.abs().amax(dim, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (vectors / scales).to(torch.float8_e4m3fn).float() * scales


class _RoundedScores(TorchFunctionMode):
    """Inside an indexer, the product over 128 values is the one between queries and keys."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.matmul and args[0].shape[-1] == 128:
            args = _as_e4m3(args[0], -1), _as_e4m3(args[1], -2)
        return function(*args, **kwargs or {})


def _in_mode(forward):
    def rounded(*args, **kwargs):
        with _RoundedScores():
            return forward(*args, **kwargs)

    return rounded


def round_index_scores(model):
    """Every engine holds the indexer's vectors in e4m3, so past the top-k transformers must round them too."""
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            module.forward = _in_mode(module.forward)
    return model


class Oracle:
    def __init__(self, model):
        is_flash = json.loads((model / "config.json").read_text())["model_type"] == "glm5_next"
        kind = AutoModelForImageTextToText if is_flash else AutoModelForCausalLM
        self.model = kind.from_pretrained(model, dtype=torch.float32, use_kernels=False).eval()
        self.model.generation_config.eos_token_id = None
        round_index_scores(self.model)

    def greedy(self, prompt, count):
        tokens = torch.tensor([prompt])
        out = self.model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False)
        return out[0, len(prompt) :].tolist()

    @torch.no_grad()
    def teacher_forced(self, tokens):
        scores = self.model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
        return scores.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]

    @torch.no_grad()
    def shortfalls(self, prompt, answer):
        """How much less likely each token of the answer is than the first choice."""
        logits = self.model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return (logits.amax(1) - logits.gather(1, torch.tensor(answer)[:, None])[:, 0]).tolist()


def easier_to_draft(model, folder):
    """A copy of a sample model whose layers count for less, so that three drafts in a row are often right."""
    outputs = ("o_proj.weight", "down_proj.weight")
    return edited(model, folder, lambda old: old | {name: old[name] / 4 for name in old if name.endswith(outputs)})


def edited(model, folder, edit, **config):
    shutil.copytree(model, folder)
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def reconstructed(weights):
    """With plain experts in place of EXL3 ones."""
    plain = {name: tensor for name, tensor in weights.items() if ".rank" not in name}
    for name in sorted(name.removesuffix("trellis") for name in weights if name.endswith(".trellis")):
        shared = re.sub(r"experts\.\d+", "experts.shared_h", name)
        vectors = (weights.get(name + kind, weights.get(shared + kind)) for kind in ("suh", "svh"))
        piece, whole = reconstruct(weights[name + "trellis"], *vectors).T, re.sub(r"rank\d\.", "weight", name)
        plain[whole] = torch.cat([plain.get(whole, torch.empty(0)), piece], int("down_proj" in name))
    return plain
