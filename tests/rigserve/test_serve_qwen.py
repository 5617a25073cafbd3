"""`rigserve serve` runs a small Qwen hybrid as two stages: on the CPU engine, and on a Hopper card as an sm_80 one."""

import random
import statistics

import pytest
import torch
import yaml

from tests.qwen import write_qwen
from tests.servers import Server, as_ampere_env, rigserve

pytestmark = pytest.mark.engine

HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
REAL_HEADS = {
    **{"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
PLAN = ("--tp", 1, "--layers", "4,2", "--mtp", 2, "--context", 4096, "--verbose")


def gaps_from_transformers(api, model, lengths, count):
    """Return how much less likely transformers finds each token of the answers than its own first choice."""
    prompts = [random.Random(length).choices(range(256), k=length) for length in lengths]
    extras = {"ignore_eos": True, "return_token_ids": True}
    reply = api.client.completions.create(
        model=api.model, prompt=prompts, max_tokens=count, temperature=0, extra_body=extras
    )
    gaps = []
    for given, choice in zip(prompts, reply.choices, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([given + choice.token_ids])).logits[0, len(given) - 1 : -1]
        gaps += (logits.max(-1).values - logits[range(count), choice.token_ids]).tolist()
    assert api.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    return gaps


@pytest.mark.long
def test_on_the_cpu_engine(tmp_path):
    model = write_qwen(tmp_path)
    with Server(tmp_path, *PLAN, CUDA_VISIBLE_DEVICES="") as server:
        api = server.api
        assert max(gaps_from_transformers(api, model, (1, 40, 600), 16)) < 1e-4
        reply = api.client.chat.completions.create(
            model=api.model, messages=[{"role": "user", "content": "Hi"}], max_tokens=4
        )
        assert reply.usage.completion_tokens == 4


@pytest.mark.gpu
@pytest.mark.skipif(not HOPPER, reason="only a Hopper card can pass for an sm_80 one")
def test_on_a_card_as_ampere(tmp_path):
    (folder := tmp_path / "qwen").mkdir()
    model, (host,) = write_qwen(folder, torch.bfloat16, **REAL_HEADS), yaml.safe_load(rigserve("probe").stdout)["hosts"]
    (rig := tmp_path / "rig.yaml").write_text(yaml.safe_dump({"hosts": [host | {"memory_utilization": 0.1}]}))
    flags = ("--rig", rig, "--share-gpu", "--", f"--kv-cache-memory-bytes={1 << 28}")
    with Server(folder, *PLAN, *flags, **as_ampere_env(tmp_path)) as server:
        gaps = gaps_from_transformers(server.api, model, (1, 40, 600, 2500), 64)
        print(f"\n{gaps.count(0)} of {len(gaps)} first choices, mean gap {statistics.fmean(gaps):.4f}")
        assert statistics.fmean(gaps) < 0.02
        assert "Capturing" in server.output
