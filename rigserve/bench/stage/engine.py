"""Run and time a stage with random weights in this process, on our plugin or on stock vLLM."""

import json
import os
import statistics
import sys
import time
import timeit
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from rigserve.placement.launch.settings import DEFAULT_ENV, HostSettings, Launch
from rigserve.placement.plan import Assignment, Layout, Plan, StagePlacement

_ROUNDS, _STEPS, _PROFILED_STEPS = 5, 40, 16
_PLUGIN_FLAGS = ("--worker-cls", "--scheduler-cls")
_WORKLOAD_FLAGS = (
    "--max-model-len",
    "--max-num-seqs",
    "--speculative-config",
    "--override-generation-config",
    "--language-model-only",
)

Engine = Literal["ours", "stock", "defaults"]
"""`stock` is vLLM with our serving flags, so it multiplies with Marlin. `defaults` is told only what the work is."""


def one_card_launch(folder: str, layout: Layout, memory_utilization: float, p2p: bool = False) -> Launch:
    settings = HostSettings(
        address="127.0.0.1", interface="lo", model_path=folder, memory_utilization=memory_utilization, p2p=p2p
    )
    plan = Plan(layout=layout, assignment=Assignment(placements=(StagePlacement(host="local", gpus=(0,), link="X"),)))
    return Launch(plan=plan, host_settings={"local": settings}, on_cpu=False)


def set_environment(launch: Launch, ours: bool) -> None:
    """Set the rank's environment, or for stock vLLM only the variables that keep it offline.

    Call this before vLLM is imported and before CUDA starts.
    """
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to standard output, which `--json` needs for itself.
    offline = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", **DEFAULT_ENV}
    os.environ.update(launch.rank_env(0) if ours else offline, VLLM_ENABLE_V1_MULTIPROCESSING="0")


def flags_for(engine: Engine, serving_flags: Sequence[str]) -> list[str]:
    if engine == "defaults":
        return [flag for flag in serving_flags if flag.startswith(_WORKLOAD_FLAGS)]
    return [flag for flag in serving_flags if engine == "ours" or not flag.startswith(_PLUGIN_FLAGS)]


def engine_config(launch: Launch, config: dict[str, Any], engine: Engine, more_args: Sequence[str]) -> Any:
    """Return vLLM's config, with the defaults of its server."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from rigserve.bench.stage.random_loader import LOAD_FORMAT

    folder = launch.host_settings_of(0).model_path
    Path(folder, "config.json").write_text(json.dumps(config))
    planned = flags_for(engine, launch.vllm_args(config))
    flags = [f"--model={folder}", f"--load-format={LOAD_FORMAT}", "--skip-tokenizer-init", *planned, *more_args]
    # The flags that this parser does not know are for the HTTP server.
    args, _ = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_known_args(flags)
    args.distributed_executor_backend, args.reasoning_parser = "uni", ""
    args.gpu_memory_utilization = launch.host_settings_of(0).memory_utilization
    if engine == "ours":
        args.additional_config = launch.additional_config()
    elif args.speculative_config:
        # Marlin cannot run this drafter's BF16 experts, and vLLM's next choice downloads its kernels.
        args.speculative_config["moe_backend"] = "triton"
    return EngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)


class StageEngine:
    """This wraps an in-process vLLM engine, and times its prefill and decode steps in microseconds."""

    def __init__(self, vllm_config: Any) -> None:
        from vllm.v1.engine.llm_engine import LLMEngine

        self._engine = LLMEngine.from_vllm_config(vllm_config, disable_log_stats=True)
        scheduler = self._engine.engine_core.engine_core.scheduler
        if hasattr(scheduler, "pipespec"):
            scheduler.pipespec = None  # Requests then take ordinary steps, and chunks run only when asked for.

    @property
    def worker(self) -> Any:
        return self._engine.model_executor.driver_worker.worker

    def _prefill(self, streams: int, prompt_tokens: int, new_tokens: int = 4096) -> list[str]:
        """Add requests and step until each has a first token."""
        from vllm import SamplingParams

        names, model = [f"{time.monotonic_ns()}-{n}" for n in range(streams)], self._engine.model_config
        sampling = SamplingParams(temperature=1, max_tokens=new_tokens, ignore_eos=True)
        for name in names:
            prompt = {"prompt_token_ids": torch.randint(model.get_vocab_size(), (prompt_tokens,)).tolist()}
            self._engine.add_request(name, prompt, sampling)
        begun: set[str] = set()
        while len(begun) < streams:
            begun.update(output.request_id for output in self._engine.step())
        return names

    def _finish(self, names: list[str]) -> None:
        self._engine.abort_request(names)
        for _ in range(4):  # Drain the steps that were already queued on the card.
            self._engine.step()
        torch.cuda.synchronize()

    def _round_us(self) -> float:
        start, steps = time.perf_counter(), 0
        while steps < _STEPS:
            steps += bool(self._engine.step())
        return (time.perf_counter() - start) / _STEPS * 1e6

    def prefill_us(self, prompt_tokens: int) -> float:
        start = time.perf_counter()
        names = self._prefill(1, prompt_tokens, new_tokens=1)
        elapsed = time.perf_counter() - start
        self._finish(names)
        return elapsed * 1e6

    def decode_us(self, streams: int, prompt_tokens: int) -> float:
        """Return the median time of a decode step.

        A step verifies equally many tokens however many are accepted, so its time does not depend on the weights.
        """
        names = self._prefill(streams, prompt_tokens)
        rounds = [self._round_us() for _ in range(1 + _ROUNDS)]
        self._finish(names)
        return statistics.median(rounds[1:])

    def profile(self, streams: int, prompt_tokens: int) -> list[dict[str, Any]]:
        """Return each kernel's launches and time in a decode step.

        Shared experts run at the same time as other kernels, so the times overlap.
        """
        names = self._prefill(streams, prompt_tokens)
        self._round_us()
        kernels = profile_kernels(self._round_us, _STEPS)
        self._finish(names)
        return kernels

    def profile_prefill(self, prompt_tokens: int) -> list[dict[str, Any]]:
        """Return each kernel's launches and time in the prefill of one prompt, up to its first token."""
        return profile_kernels(partial(self.prefill_us, prompt_tokens), 1)

    def chunk_us(self, width: int, context: int) -> float:
        """Return the median time of a chunk of context drafts. The host prepares it while the card waits."""
        from rigserve.bench.stage.chunks import chunk_steps

        with chunk_steps(self.worker, width, context) as run:
            return statistics.median(timeit.repeat(run, number=1, repeat=_STEPS)) * 1e6

    def profile_chunk(self, width: int, context: int) -> list[dict[str, Any]]:
        """Return each kernel's launches and time in a chunk of context drafts."""
        from rigserve.bench.stage.chunks import chunk_steps

        with chunk_steps(self.worker, width, context) as run:
            return profile_kernels(partial(timeit.timeit, run, number=_PROFILED_STEPS), _PROFILED_STEPS)


def profile_kernels(work: Any, steps: int) -> list[dict[str, Any]]:
    """Profile `work`, which runs `steps` steps, and return each kernel's launches and time per step, longest first.

    The list is empty where CUPTI does not work.
    """
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    try:
        profiler.start()
    except (RuntimeError, AssertionError):
        return []
    work()
    profiler.stop()
    kernels = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    launches, times = Counter(event.name for event in kernels), Counter[str]()
    for event in kernels:
        times[event.name] += event.device_time
    return [{"kernel": name, "launches": launches[name] / steps, "us": us / steps} for name, us in times.most_common()]
