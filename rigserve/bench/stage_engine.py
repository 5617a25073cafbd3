"""The benchmark stage in this process, on our plugin or on stock vLLM, and what can be measured of it."""

import json
import os
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from placement.launch import SCHEDULER_CLASS, Launch, Site
from placement.plan import BLOCK_TOKENS, Assignment, Layout, Plan, Seat

_ROUNDS, _STEPS = 5, 40


class StageEngine:
    def __init__(self, folder: str, layout: Layout, ours: bool) -> None:
        # Machete is for Hopper alone. Without it both sides multiply INT8 weights with Marlin, as the rig does.
        os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_DISABLED_KERNELS="MacheteLinearKernel")
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        site = Site(address="127.0.0.1", interface="lo", model_path=folder, memory_utilization=0.5)
        plan = Plan(layout=layout, assignment=Assignment(seats=(Seat(host="local", gpus=(0,), link="X"),)))
        launch, plugin = Launch(plan=plan, sites={"local": site}, on_cpu=False), {}
        if ours:
            os.environ.update(launch.rank_env(0))
            plugin = {
                "worker_cls": launch.worker_class,
                "scheduler_cls": SCHEDULER_CLASS,
                "additional_config": launch.additional_config(),
            }
        from vllm import LLM

        from rigserve.bench.stage_model import LOAD_FORMAT, planned_memory, stage_config

        Path(folder, "config.json").write_text(json.dumps(stage_config()))
        self._engine = LLM(
            folder,
            load_format=LOAD_FORMAT,
            skip_tokenizer_init=True,
            kv_cache_dtype="fp8_ds_mla",
            block_size=BLOCK_TOKENS,
            kv_cache_memory_bytes=(layout.context + 4 * BLOCK_TOKENS) * planned_memory(layout).token_bytes,
            gpu_memory_utilization=0.5,
            enable_extensible_kv_cache=False,
            max_model_len=layout.context,
            max_num_seqs=layout.max_seqs,
            max_num_batched_tokens=layout.max_batched_tokens,
            enable_prefix_caching=False,
            enable_flashinfer_autotune=False,
            speculative_config={
                "method": "mtp",
                "num_speculative_tokens": layout.mtp,
                "draft_sample_method": "probabilistic",
            },
            **plugin,
        ).llm_engine

    def _prefill(self, streams: int, prompt_tokens: int) -> list[str]:
        """Add requests and step until each has a first token."""
        from vllm import SamplingParams

        names, vocabulary = [f"{time.monotonic_ns()}-{n}" for n in range(streams)], self._engine.model_config
        for name in names:
            prompt = {"prompt_token_ids": torch.randint(vocabulary.get_vocab_size(), (prompt_tokens,)).tolist()}
            self._engine.add_request(name, prompt, SamplingParams(temperature=1, max_tokens=4096, ignore_eos=True))
        begun: set[str] = set()
        while len(begun) < streams:
            begun.update(output.request_id for output in self._engine.step())
        return names

    def _finish(self, names: list[str]) -> None:
        self._engine.abort_request(names)
        for _ in range(4):  # Steps that were already on the card.
            self._engine.step()
        torch.cuda.synchronize()

    def _round_us(self) -> float:
        start, steps = time.perf_counter(), 0
        while steps < _STEPS:
            steps += bool(self._engine.step())
        return (time.perf_counter() - start) / _STEPS * 1e6

    def prefill_us(self, prompt_tokens: int) -> float:
        start = time.perf_counter()
        names = self._prefill(1, prompt_tokens)
        elapsed = time.perf_counter() - start
        self._finish(names)
        return elapsed * 1e6

    def decode_us(self, streams: int, prompt_tokens: int) -> float:
        """A step verifies three tokens a stream whatever is accepted, so its time does not depend on the weights."""
        names = self._prefill(streams, prompt_tokens)
        rounds = [self._round_us() for _ in range(1 + _ROUNDS)]
        self._finish(names)
        return statistics.median(rounds[1:])

    def profile(self, streams: int, prompt_tokens: int) -> list[dict[str, Any]]:
        """Each kernel's launches and time in a decode step. Shared experts run beside others, so times overlap."""
        names = self._prefill(streams, prompt_tokens)
        self._round_us()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self._round_us()
        self._finish(names)
        kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        launches, times = Counter(event.name for event in kernels), Counter[str]()
        for event in kernels:
            times[event.name] += event.device_time
        return [
            {"kernel": name, "launches": launches[name] / _STEPS, "us": us / _STEPS} for name, us in times.most_common()
        ]
