"""This module holds the base class of the GPU and CPU workers."""

from pathlib import Path
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu_worker import Worker

from rigserve.common.errors import UserError
from rigserve.patches import rebind
from rigserve.patches.kept_weights.rank import keep_weights_in, own_weights
from rigserve.patches.loader.stage import StageLoader
from rigserve.patches.weights.drafter import guard_small_vocabulary, quantise_projections
from rigserve.patches.weights.exl3_config import Exl3Config
from rigserve.patches.worker import links
from rigserve.patches.worker.in_use import attention_layers, kernels_in_use
from rigserve.patches.worker.progress import report
from rigserve.placement.launch.advice import BROKEN_LINK_ADVICE
from rigserve.placement.launch.settings import Launch, unquantised_cache_type
from rigserve.placement.models.exl3 import exl3_of
from rigserve.placement.models.families.glm5_flash import Glm5Flash


class PlannedWorker(Worker):
    """Takes its rank's settings from the Plan, and reports each start-up phase to the replica."""

    rebindings: tuple[rebind.Use, ...] = ()
    load_format = StageLoader.FORMAT

    def __init__(self, vllm_config: Any, local_rank: int, rank: int, *args: Any, **kwargs: Any) -> None:
        self.launch = Launch.of(vllm_config)
        stage, settings = self.launch.plan.stage_of(rank), self.launch.host_settings_of(rank)
        # Each rank has its own copy of the config, so these may differ by host and by stage.
        path = str(Path(settings.model_path).expanduser())
        drafter = vllm_config.speculative_config and vllm_config.speculative_config.draft_model_config
        if drafter and drafter.model == vllm_config.model_config.model:
            drafter.model = path
        vllm_config.model_config.model = path
        if exl3 := exl3_of(vllm_config.model_config.hf_config.to_dict(), path):
            vllm_config.quant_config = Exl3Config.of_folder(Path(path), exl3, self.launch.plan.layout.tp)
        if vllm_config.load_config.load_format == "auto":
            vllm_config.load_config.load_format = self.load_format
        elif exl3:
            raise UserError("only rigserve's loader reads EXL3 experts; leave out --load-format")
        if stage.kv_cache == "bf16":  # In fp32 the flag was `auto`, and vLLM may have taken the checkpoint's FP8.
            vllm_config.cache_config.cache_dtype = unquantised_cache_type(vllm_config.model_config.dtype)
        self._planned_cache = vllm_config.cache_config.cache_dtype
        vllm_config.cache_config.gpu_memory_utilization = settings.memory_utilization / self.launch.ranks_on_card(rank)
        vllm_config.parallel_config.disable_custom_all_reduce |= stage.all_reduce != "custom"
        if settings.p2p is False:  # FlashInfer's fused all-reduce writes into the other cards' memory.
            vllm_config.compilation_config.pass_config.fuse_allreduce_rms = False
        # vLLM names its cache of compiled graphs after this, so each start would otherwise compile them again.
        vllm_config.additional_config |= self.launch.lasting_config()
        # Other backends may keep addresses inside tensors, or state outside the model, which a record cannot carry.
        can_record = self.launch.on_cpu or vllm_config.kernel_config.moe_backend == "marlin"
        if can_record and vllm_config.load_config.load_format == self.load_format:
            keep_weights_in(self.launch.store_of(rank))
        rebind.apply(*self.rebindings)
        # A CPU that stands in for a card has none of vLLM's kernels, whichever that card would use.
        if stage.kernels == "portable" or self.launch.on_cpu:
            if self.launch.plan.layout.family == Glm5Flash.NAME:
                rebind.apply("flash")
                # On Hopper and B200, vLLM would otherwise replace parts of a decode step with kernels of its own.
                vllm_config.additional_config["decode_backend"] = "stock"
            elif hasattr(vllm_config.model_config.hf_config, "index_topk"):
                rebind.apply("portable")
        # Not super(): the CPU worker's own constructor needs an extension that the CUDA wheel lacks.
        Worker.__init__(self, vllm_config, local_rank, rank, *args, **kwargs)
        report(self.launch, rank, "connecting ranks")

    def check_links(self) -> None:
        """Test the all-reduce and the hops. The replica holds this phase to a deadline."""
        report(self.launch, self.rank, "checking links")
        try:
            links.check_all_reduce(self.device)
            links.check_hops(self.device)
        except links.CorruptLinkError as error:
            where = f"On host {self.launch.plan.placement_of(self.rank).host}, GPU {self.launch.plan.gpu_of(self.rank)}"
            raise UserError(f"{where}, {error}. {BROKEN_LINK_ADVICE}.") from None

    @property
    def models(self) -> list[torch.nn.Module]:
        """Return the target model, and the drafter if this rank has one."""
        return [model for model in (self.get_model(), self.get_draft_model()) if model is not None]

    def describe_kernels(self) -> dict[str, Any]:
        """Return the kernels that this rank runs. The replica calls this method by name."""
        return {**kernels_in_use(self.models), "tuned": False}

    def took_kept_weights(self) -> bool:
        """Return whether this rank found its weights in memory. The replica calls this method by name."""
        return own_weights(self.vllm_config).taken

    def load_model(self, **kwargs: Any) -> None:
        report(self.launch, self.rank, "loading weights")
        super().load_model(**kwargs)
        precision, drafter = self.launch.plan.layout.draft_weights, self.get_draft_model()
        kept = own_weights(self.vllm_config)
        if drafter is not None and precision != "bf16":
            if kept.taken:
                kept.repeat_step(drafter)
            else:
                kept.begin_step(drafter)
                with set_current_vllm_config(self.vllm_config):
                    self.model_runner.model_memory_usage += quantise_projections(drafter, precision)
                kept.end_step()
        kept.finish_loading()
        if drafter is not None:
            guard_small_vocabulary(drafter)
        self._require_planned_cache()
        report(self.launch, self.rank, "sizing the cache")

    def _require_planned_cache(self) -> None:
        """Fail if vLLM gave a layer a KV cache type other than the planned one.

        `auto` is allowed: a layer has it only if it is unquantised, as `--kv-cache-dtype-skip-layers` may ask.
        """
        layers = attention_layers(module for model in self.models for module in model.modules())
        if others := {layer.kv_cache_dtype for layer in layers} - {self._planned_cache, "auto"}:
            planned = self.launch.plan.stage_of(self.rank).kv_cache
            raise UserError(f"the plan has a {planned} KV cache, and vLLM made it {min(others)}; change --kv-cache")

    def compile_or_warm_up_model(self) -> Any:
        report(self.launch, self.rank, "warming up")
        times = super().compile_or_warm_up_model()
        stage, tp_rank = divmod(self.rank, self.launch.plan.layout.tp)
        if self.launch.progress_key and tp_rank == 0 and hasattr(self.model_runner, "activity"):
            self.model_runner.activity.report_to(self.launch.activity_key(stage))
        own_weights(self.vllm_config).hand_over()
        report(self.launch, self.rank, "starting the API")
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        if not hasattr(self.model_runner, "run_step"):
            return super().execute_model(scheduler_output)
        return self.model_runner.run_step(scheduler_output, self._execute)

    def _execute(self, step: Any) -> Any:
        """Run one step, over the packed hop if the runner offers one and over vLLM's transport otherwise."""
        self._pp_transport = self.model_runner.hop_for(step)
        return super().execute_model(step)
