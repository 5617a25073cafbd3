"""A small Qwen hybrid, planned by the planner, runs on the CPU engine and gives transformers' tokens."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

from rigserve.bench.cpu_engine import CpuEngine
from rigserve.checkpoint.sample.tokenizer import VOCABULARY, write_tokenizer
from rigserve.placement import planner
from rigserve.placement.hardware.rig import Host, Rig
from rigserve.placement.models.config import shape_from_folder
from rigserve.placement.models.shards import INDEX
from rigserve.placement.options import PlanOptions
from tests import engine_calls as calls

pytestmark = [pytest.mark.engine, pytest.mark.long]

ARRIVALS = [(300, 30, 0), (150, 20, 3), (1, 6, 9), (70, 10, 9)]
"""Each request is its prompt length, its answer length and the step at which it arrives.

The prompt of one token joins a step of decodes, where vLLM would pad it with placeholder drafts.
"""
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


def prompt(length):
    return random.Random(length).choices(range(256), k=length)


def write_qwen(folder):
    """Write a Qwen3.5 with a shard for each layer, and return it as transformers' model.

    Its layers change the hidden state only a little, so that an MTP layer that passes the embedding on is often right.
    """
    from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

    torch.manual_seed(0)
    model = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=TEXT, vision_config=VISION)).eval()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-3)  # A slow decay makes a token depend on a state from far back.
        elif weight.dim() > 1:
            gain = 0.15 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
            weight.data.normal_(std=1 if "embed_tokens" in name else gain * weight[0].numel() ** -0.5)
    weights = model.state_dict()
    last = "model.language_model.layers.5."
    weights |= {name.replace(last, "mtp.layers.0."): each.clone() for name, each in weights.items() if last in name}
    weights |= {
        f"mtp.{name}.weight": torch.zeros(128) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    weights["mtp.fc.weight"] = torch.eye(128, 256)
    index = {name: f"{'.'.join(name.split('.')[:4]).removesuffix('.weight')}.safetensors" for name in weights}
    for shard in set(index.values()):
        save_file({name: each for name, each in weights.items() if index[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    write_tokenizer(folder)
    return model


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    model = write_qwen(folder)

    def greedy(tokens, count):
        output = model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
        return output[0, len(tokens) :].tolist()

    return folder, greedy


def start(folder, **options):
    rig, options = (
        Rig(hosts=[Host(name="local", gpu="cpu", count=4)]),
        {"context": 512, "max_batched_tokens": 200} | options,
    )
    return CpuEngine(folder, planner.plan(rig, shape_from_folder(folder), PlanOptions(**options)).plan.layout)


@pytest.mark.parametrize(("tp", "layers", "drafts"), [(1, (4, 2), 2), (2, (3, 3), 0)])
def test_two_stages_give_transformers_tokens_also_after_a_prefix_cache_hit(qwen, tp, layers, drafts):
    folder, greedy = qwen
    with start(folder, tp=tp, layers=layers, mtp=drafts) as engine:
        assert {left for left, *_ in engine.run(calls.on_ranks, calls.warm_up)} == {0}
        requests = [(prompt(length), {"max_tokens": count, "ignore_eos": True}, at) for length, count, at in ARRIVALS]
        answers = engine.run(calls.generate, *requests)
        assert answers == [greedy(prompt(length), count) for length, count, _ in ARRIVALS]
        assert engine.run(calls.metric, "vllm:prefix_cache_hits") == 0
        next_turn = prompt(300) + answers[0] + prompt(40)
        assert engine.run(calls.generate, (next_turn, {"max_tokens": 20, "ignore_eos": True}, 0)) == [
            greedy(next_turn, 20)
        ]
        assert engine.run(calls.metric, "vllm:prefix_cache_hits") > 0
        if drafts:
            accepted, drafted = (
                engine.run(calls.metric, f"vllm:spec_decode_num_{n}_tokens") for n in ("accepted", "draft")
            )
            assert 0 < accepted < drafted
