"""A whole last stage on our kernels and on stock vLLM, one after the other, each in a process of its own."""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from placement.launch import SCHEDULER_CLASS, Launch, Site
from placement.plan import Assignment, Layout, Plan, Seat, Stage
from rigserve.bench.results import Row

_CONTEXT, _DECODE_PROMPT, _PREFILL_PROMPT = 524288, 4096, 32768
_ROUNDS, _STEPS = 5, 40
_POOL_BYTES = 6 << 30
_DEADLINE_S = 1800


def measure() -> list[Row]:
    ours = _in_own_process(True)
    stock = _in_own_process(False) if torch.cuda.get_device_capability()[0] >= 9 else {}
    return [Row(work, time_us, "stock vLLM", stock.get(work)) for work, time_us in ours.items()]


def _in_own_process(ours: bool) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_measure_one, ours).result(_DEADLINE_S)
        finally:
            for child in multiprocessing.active_children():
                child.kill()


def _measure_one(ours: bool) -> dict[str, float]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to standard output, which `--json` owns.
    with tempfile.TemporaryDirectory() as folder:
        engine = _start(folder, ours)
        _decode_us(engine, 1)
        _prefill_us(engine)  # The first long prompt compiles kernels.
        return {
            "Decode step, 1 stream": _decode_us(engine, 1),
            "Decode step, 8 streams": _decode_us(engine, 8),
            f"Prefill, {_PREFILL_PROMPT:,} tokens": statistics.median(_prefill_us(engine) for _ in range(3)),
        }


def _start(folder: str, ours: bool) -> Any:
    # Machete is for Hopper alone. Without it both sides multiply INT8 weights with Marlin, as the rig does.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_DISABLED_KERNELS="MacheteLinearKernel")
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    from vllm import LLM

    from rigserve.bench.stage_model import LAYERS, LOAD_FORMAT, stage_config

    Path(folder, "config.json").write_text(json.dumps(stage_config()))
    plugin = {}
    if ours:
        stage = Stage(gpu="local", layers=LAYERS, kv_cache="int8", kernels="portable")
        layout, seat = Layout(tp=1, stages=(stage,), context=_CONTEXT, mtp=2), Seat(host="local", gpus=(0,), link="X")
        site = Site(address="127.0.0.1", interface="lo", model_path=folder, memory_utilization=0.5)
        launch = Launch(
            plan=Plan(layout=layout, assignment=Assignment(seats=(seat,))), sites={"local": site}, on_cpu=False
        )
        plugin = {
            "worker_cls": launch.worker_class,
            "scheduler_cls": SCHEDULER_CLASS,
            "additional_config": launch.additional_config(),
        }
    return LLM(
        folder,
        load_format=LOAD_FORMAT,
        skip_tokenizer_init=True,
        kv_cache_dtype="fp8_ds_mla",
        block_size=64,
        kv_cache_memory_bytes=_POOL_BYTES,
        gpu_memory_utilization=0.5,
        enable_extensible_kv_cache=False,
        max_model_len=_CONTEXT,
        max_num_seqs=8,
        max_num_batched_tokens=2048,
        enable_prefix_caching=False,
        enable_flashinfer_autotune=False,
        speculative_config={"method": "mtp", "num_speculative_tokens": 2, "draft_sample_method": "probabilistic"},
        **plugin,
    ).llm_engine


def _prefill(engine: Any, streams: int, prompt_tokens: int) -> list[str]:
    """Add requests and step until each has a first token."""
    from vllm import SamplingParams

    names = [f"{time.monotonic_ns()}-{stream}" for stream in range(streams)]
    for name in names:
        prompt = {"prompt_token_ids": torch.randint(engine.model_config.get_vocab_size(), (prompt_tokens,)).tolist()}
        engine.add_request(name, prompt, SamplingParams(temperature=1, max_tokens=4096, ignore_eos=True))
    begun: set[str] = set()
    while len(begun) < streams:
        begun.update(output.request_id for output in engine.step())
    return names


def _finish(engine: Any, names: list[str]) -> None:
    engine.abort_request(names)
    for _ in range(4):  # Steps that were already on the card.
        engine.step()
    torch.cuda.synchronize()


def _prefill_us(engine: Any) -> float:
    start = time.perf_counter()
    names = _prefill(engine, 1, _PREFILL_PROMPT)
    elapsed = time.perf_counter() - start
    _finish(engine, names)
    return elapsed * 1e6


def _decode_us(engine: Any, streams: int) -> float:
    """A step verifies three tokens a stream whatever is accepted, so its time does not depend on the weights."""
    names, rounds = _prefill(engine, streams, _DECODE_PROMPT), []
    for _ in range(1 + _ROUNDS):
        start, steps = time.perf_counter(), 0
        while steps < _STEPS:
            steps += bool(engine.step())
        rounds.append((time.perf_counter() - start) / _STEPS)
    _finish(engine, names)
    return statistics.median(rounds[1:]) * 1e6
