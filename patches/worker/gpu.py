"""This module holds the worker for a rank on a CUDA card."""

from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.utils.mem_utils import MemorySnapshot
from vllm.utils.torch_utils import current_stream

from rigserve.common.errors import UserError
from rigserve.patches import rebind
from rigserve.patches.kernels import tuning
from rigserve.patches.weights import experts, projections
from rigserve.patches.worker.choice import make_runner
from rigserve.patches.worker.planned import PlannedWorker
from rigserve.patches.worker.warmup import warm_up
from rigserve.placement.tuning import tuning_file

logger = init_logger("vllm.rigserve")  # Only loggers under "vllm" reach its log.


class GpuWorker(PlannedWorker):
    """Checks that it has the planned card, switches to tuned kernels, and warms them up."""

    rebindings = ("marlin",)
    _uses_tuning = False

    def _init_workspace_and_model_runner(self) -> None:
        found = f"GPU-{torch.cuda.get_device_properties(self.device).uuid}"
        if (planned := self.launch.uuid_of(self.rank)) not in (None, found):
            raise RuntimeError(f"rank {self.rank} should be on {planned}, and CUDA gave it {found}")
        logger.info("rank %d is on %s", self.rank, found)
        # The first call switches to a stream of vLLM's own. PyNccl usually makes it, but where PyNccl did not load it
        # would come after the pipeline's handler has noted the old stream, and stages would race on sampled tokens.
        current_stream()
        if not envs.VLLM_ALLREDUCE_USE_FLASHINFER or self.launch.host_settings_of(self.rank).p2p is False:
            rebind.apply("plain all-reduce")
        self.check_links()
        # vLLM leaves NCCL's buffers outside `memory_utilization`, and the link check has just allocated more of them.
        torch.cuda.empty_cache()
        self.init_snapshot = MemorySnapshot(device=self.device)
        super()._init_workspace_and_model_runner()

    def _make_model_runner(self) -> Any:
        return make_runner(self.vllm_config, self.device)

    def load_model(self, **kwargs: Any) -> None:
        super().load_model(**kwargs)
        for module in (module for model in self.models for module in model.modules()):
            # Qwen3.5's norms take FlashInfer's kernels, which nvcc must build. Their Triton kernel needs no toolkit.
            if type(module).__name__.endswith("RMSNorm") and hasattr(module, "use_flashinfer"):
                module.use_flashinfer = False
        card = torch.cuda.get_device_name(self.device)
        try:
            tuning.active = tuning_file.load(card)
        except UserError as error:
            logger.warning("This rank runs untuned: %s", error)
        for what, kind in (("INT8 projections", projections), ("layers of 4-bit experts", experts)):
            if tuned := sum(map(kind.use_tuned, self.models)):
                self._uses_tuning = True
                logger.info("%d %s use our kernel, as tuned in %s", tuned, what, tuning_file.path_for(card))

    def describe_kernels(self) -> dict[str, Any]:
        return super().describe_kernels() | {"tuned": self._uses_tuning}

    def _maybe_activate_jit_monitor(self) -> None:
        """Warm up first. vLLM calls this once its graphs are captured, and then logs each kernel that compiles."""
        if self.vllm_config.kernel_config.enable_jit_warmup and not self.model_runner.is_pooling_model:
            warm_up(self)
        super()._maybe_activate_jit_monitor()

    def determine_available_memory(self) -> int:
        if self.launch.ranks_on_card(self.rank) > 1 and self.cache_config.kv_cache_memory_bytes is None:
            # vLLM measures the whole card, and would count the other ranks' memory as this one's.
            self.cache_config.kv_cache_memory_bytes = (
                self.requested_memory - self.model_runner.model_memory_usage
            ) // 2
        return int(super().determine_available_memory())
