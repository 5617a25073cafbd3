"""A rank on a CPU."""

import os
from typing import Any

import psutil
import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from patches.worker.planned import PlannedWorker


def _linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """oneDNN spreads a single row's product over the threads, which torch's default does not on every processor."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class CpuWorker(PlannedWorker, CPUWorker):
    rebindings = ("cpu", "cpu queues")

    def init_device(self) -> None:
        self.parallel_config.disable_custom_all_reduce = True
        # Stages take turns, so only a stage's own ranks share the cores. One is left spare: threads that meet after
        # every product slow down several times over when anything else runs.
        cores = len(os.sched_getaffinity(0)) - 1
        torch.set_num_threads(min(max(cores // self.launch.plan.layout.tp, 1), 4))
        super().init_device()

    def load_model(self, **kwargs: Any) -> None:
        super().load_model(**kwargs)
        for layer in self.get_model().modules():
            if hasattr(layer, "cpu_linear"):
                layer.cpu_linear = _linear

    def determine_available_memory(self) -> int:
        """An upper bound: the launch sets the pool's size outright."""
        return psutil.virtual_memory().available
