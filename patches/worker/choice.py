"""Which model runner a rank builds."""

from typing import Any

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from rigserve.patches.pipespec.chunks import pipespec_runs
from rigserve.patches.pipespec.runner import PipeSpecRunner
from rigserve.patches.runner.stage import StageRunner
from rigserve.placement.launch.settings import SCHEDULER_CLASS


def make_runner(vllm_config: Any, device: torch.device) -> GPUModelRunner:
    """Under any scheduler but ours, the whole step is vLLM's own."""
    if vllm_config.scheduler_config.scheduler_cls != SCHEDULER_CLASS:
        return GPUModelRunner(vllm_config, device)
    return (PipeSpecRunner if pipespec_runs(vllm_config) else StageRunner)(vllm_config, device)
