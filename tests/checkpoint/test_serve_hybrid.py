"""Serve quantised samples on the CPU engine, and compare them with transformers on dequantised weights."""

import random
import re

import pytest
import torch
import yaml

from tests.checkpoint.by_hand import shard_of, unpacked
from tests.oracle import Oracle
from tests.servers import Server, rigserve

pytestmark = pytest.mark.engine

PROMPT = random.Random(0).choices(range(256), k=128)
"""The prompt fits in the indexer's top-k, because beyond that, ties between keys add errors of their own."""
READ_MB_S = 2


def errors(api, oracle):
    return (torch.tensor(api.teacher_forced(PROMPT)[0]) - oracle.teacher_forced(PROMPT)).abs()


class TestTheHybridInTwoStages:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, hybrid, tmp_path_factory):
        host = {
            "name": "solo",
            "gpu": "cpu",
            "topology": "  GPU0 GPU1\nGPU0 X PIX\nGPU1 PIX X\n",
            "read_mb_s": READ_MB_S,
        }
        (rig := tmp_path_factory.mktemp("rig") / "rig.yaml").write_text(yaml.safe_dump({"hosts": [host]}))
        options = ["--rig", rig, "--layers", "2,2", "--context", 1024, "--verbose"]
        with Server(hybrid, *options, CUDA_VISIBLE_DEVICES="") as server:
            yield server

    def test_logits_are_those_of_the_stored_weights_and_near_the_sources(self, server, source, hybrid, tmp_path):
        own = Oracle(unpacked(hybrid, tmp_path / "hybrid"))
        assert errors(server.api, own).max() < 1e-3
        assert server.api.greedy(PROMPT[:20], 24)[0] == own.greedy(PROMPT[:20], 24)
        assert server.api.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
        assert "Decode steps use our router" in server.output
        drift = errors(server.api, Oracle(unpacked(source, tmp_path / "source")))
        print(f"error in log-probability from the source: mean {drift.mean():.4f}, largest {drift.max():.4f}")
        assert 1e-3 < drift.mean() < 0.05

    def test_each_stage_reads_its_own_shards_within_its_half_of_the_cap(self, server):
        assert server.api
        reads = re.findall(r"(stage \d|the drafter) read (\S+) MB in (\S+) s from (\d) of 8 shards", server.output)
        assert {who for who, *_ in reads} == {"stage 0", "stage 1", "the drafter"}
        for _, megabytes, seconds, shards in reads:
            assert int(shards) < 8
            assert float(seconds) + 0.25 >= float(megabytes) / (READ_MB_S / 2) > 1


@pytest.mark.long
@pytest.mark.parametrize("which", ["source", "hybrid"])
def test_both_formats_split_across_two_cards(request, tmp_path, which):
    folder = request.getfixturevalue(which)
    with Server(folder, "--tp", 2, "--context", 1024, CUDA_VISIBLE_DEVICES="") as server:
        assert errors(server.api, Oracle(unpacked(folder, tmp_path / "plain"))).max() < 1e-3


@pytest.mark.long
def test_a_missing_shard_is_named_before_any_rank_starts(own_hybrid):
    (shard := shard_of(own_hybrid, "model.layers.2.self_attn.o_proj.weight_packed")).unlink()
    done = rigserve("serve", own_hybrid, "--port", 0, "--layers", "2,2", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert f"Host local cannot load its stages: {shard} is missing" in done.stderr
    assert "starting ranks" not in done.stderr
