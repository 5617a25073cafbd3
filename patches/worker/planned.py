"""What every rank does, on a GPU or a CPU: take its settings from the Plan, and say how far it has got."""

from pathlib import Path
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu_worker import Worker

from patches import rebind
from patches.loader.stage import StageLoader
from patches.weights.drafter import quantise_projections
from patches.weights.exl3_config import Exl3Config
from patches.worker.progress import report
from placement.errors import UserError
from placement.exl3 import exl3_of
from placement.launch import Launch


class PlannedWorker(Worker):
    rebindings: tuple[rebind.Use, ...] = ()
    load_format = StageLoader.FORMAT

    def __init__(self, vllm_config: Any, local_rank: int, rank: int, *args: Any, **kwargs: Any) -> None:
        self.launch = Launch.of(vllm_config)
        stage, site = self.launch.plan.stage_of(rank), self.launch.site_of(rank)
        # Each rank has its own copy of the config, so these may differ by host and by stage.
        path = str(Path(site.model_path).expanduser())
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
        vllm_config.cache_config.gpu_memory_utilization = site.memory_utilization / self.launch.ranks_on_card(rank)
        vllm_config.parallel_config.disable_custom_all_reduce |= stage.all_reduce != "custom"
        rebind.apply(*self.rebindings)
        # A CPU that stands in for a card has none of vLLM's kernels, whichever that card would use.
        if hasattr(vllm_config.model_config.hf_config, "index_topk") and (
            stage.kernels == "portable" or self.launch.on_cpu
        ):
            rebind.apply("portable")
        # Not super(): the CPU worker's own constructor needs an extension that the CUDA wheel lacks.
        Worker.__init__(self, vllm_config, local_rank, rank, *args, **kwargs)
        report(self.launch, rank, "connecting ranks")

    def load_model(self, **kwargs: Any) -> None:
        report(self.launch, self.rank, "loading weights")
        super().load_model(**kwargs)
        form, drafter = self.launch.plan.layout.draft_weights, self.get_draft_model()
        if drafter is not None and form != "bf16":
            with set_current_vllm_config(self.vllm_config):
                self.model_runner.model_memory_usage += quantise_projections(drafter, form)
        report(self.launch, self.rank, "sizing the cache")

    def compile_or_warm_up_model(self) -> Any:
        report(self.launch, self.rank, "warming up")
        times = super().compile_or_warm_up_model()
        stage, place = divmod(self.rank, self.launch.plan.layout.tp)
        if self.launch.progress_key and place == 0 and hasattr(self.model_runner, "activity"):
            self.model_runner.activity.report_to(self.launch.activity_key(stage))
        report(self.launch, self.rank, "starting the API")
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        if not hasattr(self.model_runner, "run_step"):
            return super().execute_model(scheduler_output)
        return self.model_runner.run_step(scheduler_output, self._execute)

    def _execute(self, step: Any) -> Any:
        self._pp_transport = self.model_runner.hop_for(step)
        return super().execute_model(step)
