"""This module chooses which model runner a rank builds."""

from typing import Any

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from rigserve.patches.pipespec.chunks import pipespec_enabled
from rigserve.patches.pipespec.deep_runner import DeepRunner
from rigserve.patches.pipespec.runner import PipeSpecRunner
from rigserve.patches.runner.stage import StageRunner
from rigserve.placement.launch.settings import DEEP_SCHEDULER_CLASS, SCHEDULER_CLASS


def make_runner(vllm_config: Any, device: torch.device) -> GPUModelRunner:
    """Build one of our runners under our scheduler, and vLLM's own runner under any other."""
    runners = {SCHEDULER_CLASS: PipeSpecRunner, DEEP_SCHEDULER_CLASS: DeepRunner}
    if not (runner := runners.get(vllm_config.scheduler_config.scheduler_cls)):
        return GPUModelRunner(vllm_config, device)
    return (runner if pipespec_enabled(vllm_config) else StageRunner)(vllm_config, device)
