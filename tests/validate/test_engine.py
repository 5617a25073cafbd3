"""Test `rigserve validate` against our own engine, with the demo model."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rigserve.models import fetch_model
from tests.servers import SMOLLM, Server, users_env, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone, pytest.mark.long]


@pytest.fixture(scope="module")
def server():
    with Server(fetch_model(SMOLLM), "--layers", "17,13", "--served-name", "demo") as server:
        yield server.api


def vllm_bench(server, streams, folder):
    """Run `vllm bench serve`, and return the arrival time of every token of each stream."""
    command = [
        *(Path(sys.executable).with_name("vllm"), "bench", "serve", "--base-url", server.url, "--model", "demo"),
        *("--tokenizer", fetch_model(SMOLLM), "--dataset-name", "random", "--ignore-eos", "--temperature", 0),
        *("--random-input-len", 36, "--random-output-len", 500, "--num-prompts", streams, "--max-concurrency", streams),
        *("--save-result", "--save-detailed", "--result-filename", folder / "bench.json"),
    ]
    env = users_env(RIGSERVE_CPU_ENGINE="1", VLLM_NO_USAGE_STATS="1")
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    result = json.loads((folder / "bench.json").read_text())
    each = zip(result["start_times"], result["ttfts"], result["itls"], strict=True)
    return [list(accumulate(gaps, initial=start + first)) for start, first, gaps in each]


@pytest.mark.parametrize("streams", [1, 4])
def test_decode_agrees_with_vllms_own_benchmark(server, validate, tmp_path, streams):
    """Both run at once and are compared over one window, since a CPU's speed drifts by more than the tolerance."""
    wait_for(lambda: not server.metric("vllm:num_requests_running"), 30, "an idle engine")
    with ThreadPoolExecutor() as pool:
        bench = pool.submit(vllm_bench, server, streams, tmp_path)
        wait_for(lambda: server.metric("vllm:num_requests_running") == streams, 240, "vLLM's streams")
        (cell,) = validate(server, "decode", "--concurrency", streams).decode["cells"]
        end = time.perf_counter()
    start = end - cell["seconds"]
    assert all(times[0] < start and end < times[-1] for times in bench.result())
    theirs = sum(start < each <= end for times in bench.result() for each in times) / cell["seconds"]
    print(f"\n{streams} stream(s): {cell['aggregate_tok_s']} tok/s, and {theirs:.2f} by vllm bench serve")
    assert (cell["aggregate_tok_s"], cell["flags"]) == (pytest.approx(theirs, rel=0.1), [])


def test_the_quality_gate_passes_a_model_against_itself_and_fails_a_damaged_layer(server, cli, validate, tmp_path):
    reference = tmp_path / "reference.json"
    assert cli("validate", "record", server.url, "--out", reference, "--samples", 6, "--max-tokens", 48).status == 0
    same = validate(server, "quality", "--reference", reference, "--repeats", 2)
    assert (same.status, same.quality["status"]) == (0, "passed")

    folder = shutil.copytree(fetch_model(SMOLLM), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    # As if one rank of two had dropped its share of one layer's sum.
    torch.chunk(weights["model.layers.15.mlp.down_proj.weight"], 2, dim=1)[1].zero_()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with Server(folder, "--layers", "30") as broken:
        damaged = validate(broken.api, "quality", "--reference", reference, "--repeats", 1, out="damaged")
    print(same.quality["figures"], damaged.quality["figures"], sep="\n")
    assert (damaged.status, damaged.quality["status"]) == (1, "failed")
