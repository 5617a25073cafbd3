"""This module runs the CPU engine without Ray, in a process of its own, for callers that step it by hand.

Its ranks are forked, so it starts quickly.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil

from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.models.config import config_from_folder
from rigserve.placement.plan import Assignment, Layout, Plan, StagePlacement

STOCK_SCHEDULER = "--scheduler-cls=vllm.v1.core.sched.async_scheduler.AsyncScheduler"
_DEADLINE_S = 1800

Result = TypeVar("Result")
_engine: Any = None


def cpu_launch(model: Path, layout: Layout) -> Launch:
    """Return a launch that puts every stage of `layout` on this host's CPU."""
    starts = range(0, layout.ranks, layout.tp)
    placements = tuple(
        StagePlacement(host="local", gpus=tuple(range(first, first + layout.tp)), link="PIX") for first in starts
    )
    settings = HostSettings(address="127.0.0.1", interface="lo", model_path=str(model), memory_utilization=0.5)
    return Launch(
        plan=Plan(layout=layout, assignment=Assignment(placements=placements)),
        host_settings={"local": settings},
        on_cpu=True,
    )


def engine_config(launch: Launch, vllm_args: Sequence[str]) -> Any:
    """Return vLLM's config for `launch`. This sets the process's environment, so call it before importing vLLM."""
    os.environ.update(launch.rank_env(0), CUDA_VISIBLE_DEVICES="", VLLM_WORKER_MULTIPROC_METHOD="fork")
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"  # Binding would need a NUMA node for each rank.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    model = launch.host_settings_of(0).model_path
    planned = launch.vllm_args(config_from_folder(Path(model)) if launch.plan.layout.family else {"model_type": "glm"})
    flags = [f"--model={model}", *planned, "--distributed-executor-backend=mp"]
    # The flags that this parser does not know are for the HTTP server.
    args, _ = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_known_args([*flags, *vllm_args])
    args.additional_config = launch.additional_config()
    return EngineArgs.from_cli_args(args).create_engine_config()


def _start(launch: Launch, vllm_args: Sequence[str]) -> None:
    global _engine
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to standard output, which `--json` owns.
    config = engine_config(launch, vllm_args)
    from vllm.v1.engine.llm_engine import LLMEngine
    from vllm.v1.executor import Executor

    from rigserve.patches import rebind

    rebind.apply("cpu queues")
    _engine = LLMEngine(config, Executor.get_class(config), log_stats=True)


def _call(function: Callable[..., Result], *args: Any) -> Result:
    return function(_engine, *args)


class CpuEngine:
    """Starts an engine in the background. As a context manager, it kills the engine and its ranks on exit."""

    def __init__(self, model: Path, layout: Layout, *vllm_args: str) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self._pool.submit(os.getpid).result(_DEADLINE_S))
        self._started = self._pool.submit(_start, cpu_launch(model, layout), vllm_args)

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        """Return `function(llm_engine, *args)`, called in the engine's process, which must be able to import it."""
        self._started.result(_DEADLINE_S)
        return self._pool.submit(_call, function, *args).result(_DEADLINE_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(psutil.NoSuchProcess):
            processes = [*self._process.children(recursive=True), self._process]
            if self._started.done() and error[0] is None:
                self.run(_stop)
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._pool.shutdown(cancel_futures=True)


def _stop(engine: Any) -> None:
    """Shut the engine down. If it were only killed, it would leave its queues in /dev/shm."""
    engine.engine_core.shutdown()
