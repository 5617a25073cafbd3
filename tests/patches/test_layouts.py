"""These tests run DCP, the NVFP4 KV cache, EXL3 experts and the quantised drafter on real ranks on the CPU."""

import random

import pytest
import torch

from rigserve.bench.cpu_engine import CpuEngine
from rigserve.checkpoint.sample.model import write_sample
from rigserve.placement.models.exl3 import KEY, Exl3
from rigserve.placement.plan import Layout, Stage
from tests import engine_calls as calls
from tests.oracle import Oracle, edited, reconstructed

pytestmark = pytest.mark.engine

ARRIVALS = [(300, 40, 0), (120, 20, 6), (1, 6, 12), (2, 6, 12)]
"""Each request is its prompt length, its answer length and the step at which it arrives.

One is past the top-k of 128, one crosses it, and two are so short that some ranks hold no key.
"""


def prompt(length):
    return random.Random(length).choices(range(256), k=length)


def start(model, split, *flags, kv_cache="bf16", **features):
    stages = [Stage(gpu="cpu", layers=layers, kernels="portable", kv_cache=kv_cache) for layers in split]
    layout = Layout(**{"tp": 1, "mtp": 2} | features, stages=stages, context=512, max_batched_tokens=96)
    return CpuEngine(model, layout, *flags)


def answers(engine):
    requests = [(prompt(length), {"max_tokens": count, "ignore_eos": True}, at) for length, count, at in ARRIVALS]
    tokens = engine.run(calls.generate, *requests)
    assert engine.run(calls.metric, "vllm:spec_decode_num_accepted_tokens") > 0
    return tokens


def expected(model):
    oracle = Oracle(model)
    return [oracle.greedy(prompt(length), count) for length, count, _ in ARRIVALS]


def exl3_sample(folder, tp, layers=4, **block):
    write_sample(folder, layers, False, 0, exl3=Exl3(format="exl3-trellis", tp=tp, **block))
    return folder


@pytest.mark.long
def test_exl3_experts_under_dcp_in_two_stages_with_a_4_bit_drafter(tmp_path):
    """The second stage starts on a layer without an indexer, so the ranks' choice of keys crosses the hop."""
    model = exl3_sample(tmp_path / "exl3", tp=2)
    with start(model, (2, 2), tp=2, dcp=2, pipespec=True, draft_weights="nvfp4") as engine:
        assert answers(engine) == expected(edited(model, tmp_path / "plain", reconstructed, **{KEY: None}))


@pytest.mark.long
def test_the_nvfp4_cache_keeps_latents_too_small_for_its_scales(tiny_glm, tmp_path):
    def shrunk(weights):
        gains = {"kv_a_layernorm.weight": 2.0**-12, "kv_b_proj.weight": 2.0**12}
        return {name: each * gains.get(name.rpartition("attn.")[2], 1) for name, each in weights.items()}

    with start(edited(tiny_glm, tmp_path / "small", shrunk), (8,), kv_cache="nvfp4", draft_weights="int8") as engine:
        got = torch.tensor(engine.run(calls.teacher_forced, prompt(128)))
        drift = (got - Oracle(tiny_glm).teacher_forced(prompt(128))).abs().mean()
        print(f"mean drift {drift:.3f}")
        assert 0.01 < drift < 0.25
        answers(engine)


@pytest.mark.long
@pytest.mark.parametrize(("tp", "dcp", "split"), [(2, 2, (8,)), (2, 2, (3, 5)), (4, 4, (8,)), (4, 2, (8,))])
def test_dcp_gives_the_tokens_of_the_same_layout_without_it(tiny_glm, tp, dcp, split):
    tokens = []
    for size in (dcp, 1):
        with start(tiny_glm, split, tp=tp, dcp=size) as engine:
            tokens.append(answers(engine))
    assert tokens[0] == tokens[1] == expected(tiny_glm)


@pytest.mark.long
def test_under_dcp_an_evicted_prefix_comes_back_from_host_memory(tiny_glm):
    with start(tiny_glm, (8,), "--num-gpu-blocks-override=6", tp=2, dcp=2, host_cache_tokens=2048) as engine:
        options = {"max_tokens": 8, "ignore_eos": True}
        first, *_, again = (engine.run(calls.generate, (prompt(length), options, 0)) for length in (400, 401, 402, 400))
        assert engine.run(calls.metric, "vllm:external_prefix_cache_hits") >= 256
    assert again == first == [Oracle(tiny_glm).greedy(prompt(400), 8)]


@pytest.mark.long
def test_shared_rotations_and_an_exl3_drafter_beside_another_engines_block(tmp_path):
    model = exl3_sample(tmp_path / "exl3", tp=1, rotation_layout="shared_h_v1")
    other = edited(model, tmp_path / "other", dict, quantization_config={"quant_method": "exl3", "bits": 3})
    with start(other, (4,), draft_weights="int8") as engine:
        assert answers(engine) == expected(edited(model, tmp_path / "plain", reconstructed, **{KEY: None}))


@pytest.mark.long
def test_quantised_drafters_agree_with_the_plain_one(tiny_glm):
    """Compare first draft tokens, for which every drafter sees the same inputs. Run with `-s` to see the figures."""
    batches, chances = torch.randint(256, (64, 8, 10), generator=torch.Generator().manual_seed(0)).tolist(), {}
    for form in ("bf16", "int8", "nvfp4"):
        with start(tiny_glm, (8,), mtp=1, draft_weights=form) as engine:
            chances[form] = torch.tensor(engine.run(calls.first_draft_logits, batches)).softmax(1)
    for form, least in (("int8", 0.96), ("nvfp4", 0.8)):
        same = (chances[form].argmax(1) == chances["bf16"].argmax(1)).float().mean()
        overlap = torch.minimum(chances[form], chances["bf16"]).sum(1).mean()
        print(f"\n{form}: {same:.1%} of {len(chances[form])} first choices, overlap {overlap:.1%}")
        assert min(same, overlap) > least
        assert overlap < 0.9999


def _expert(name):
    return f"model.layers.3.mlp.experts.1.up_proj.rank0.{name}"


@pytest.mark.long
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda old: old | {_expert("mcg"): torch.tensor(7).int()}, "rank0.mcg marks a codebook other than mcg"),
        (lambda old: old | {_expert("trellis"): old[_expert("trellis")][..., :32].clone()}, "and should be"),
        (lambda old: {name: old[name] for name in old.keys() - {_expert("svh")}}, f"lacks {_expert('svh')}"),
    ],
    ids=["another codebook", "two bits", "a missing vector"],
)
def test_a_faulty_exl3_tensor_is_refused_by_name(tmp_path, capfd, edit, message):
    model = edited(exl3_sample(tmp_path / "exl3", tp=1), tmp_path / "faulty", edit)
    with pytest.raises(Exception, match="initialization failed"), start(model, (4,)) as engine:
        answers(engine)
    assert message in capfd.readouterr().err
