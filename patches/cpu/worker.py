"""This module holds the worker for a rank on a CPU."""

import os
from typing import Any

import psutil
import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from rigserve.patches import rebind
from rigserve.patches.cpu import experts
from rigserve.patches.cpu.linear import pack_linear_layers
from rigserve.patches.cpu.loader import DequantizingLoader
from rigserve.patches.worker.planned import PlannedWorker
from rigserve.placement.models.families.glm5_flash import Glm5Flash


class CpuWorker(PlannedWorker, CPUWorker):
    rebindings = ("cpu", "cpu queues")
    load_format = DequantizingLoader.FORMAT

    def init_device(self) -> None:
        self.parallel_config.disable_custom_all_reduce = True
        if self.launch.plan.layout.family == Glm5Flash.NAME:
            rebind.apply("cpu flash")
            experts.swiglu_limit = self.model_config.hf_text_config.swiglu_limit or torch.inf
        elif self.model_config.is_hybrid:  # Other models need not pay for importing vLLM's linear attention.
            rebind.apply("cpu hybrid")
        # Stages take turns, so only a stage's own ranks share the cores. One is left spare: threads that synchronise
        # after every matmul slow down several times over when anything else runs.
        cores = len(os.sched_getaffinity(0)) - 1
        torch.set_num_threads(min(max(cores // self.launch.plan.layout.tp, 1), 4))
        super().init_device()
        self.check_links()

    def load_model(self, **kwargs: Any) -> None:
        super().load_model(**kwargs)
        pack_linear_layers(self.get_model())

    def determine_available_memory(self) -> int:
        """Return the host's free memory. An upper bound is enough, because the launch sets the KV cache's size."""
        return psutil.virtual_memory().available
