"""This module loads only the shards of the rank's own stage. vLLM's loader opens every shard on every rank."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from copy import copy
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.utils.torch_utils import set_default_torch_dtype

from rigserve.common.errors import UserError
from rigserve.patches.kept_weights.changes import parameters_without_memory
from rigserve.patches.kept_weights.rank import own_weights
from rigserve.patches.loader.reader import Reader
from rigserve.patches.stage import own_stage
from rigserve.patches.swap import swapped
from rigserve.patches.weights.drafter import quantised_experts
from rigserve.patches.weights.exl3 import hand_over, is_for_rank
from rigserve.placement.launch.settings import Launch
from rigserve.placement.models import exl3
from rigserve.placement.models.families.glm5_flash import Glm5Flash
from rigserve.placement.models.headers import read_entries
from rigserve.placement.models.shards import Shards, layer_of, stages_by_host

logger = init_logger("vllm.rigserve")

Weights = Iterator[tuple[str, torch.Tensor]]


class StageLoader(DefaultModelLoader):
    """Loads one stage's weights. vLLM makes one loader for the target model and another for the drafter."""

    FORMAT = "rigserve"

    def __init__(self, load_config: Any) -> None:
        stock = copy(load_config)
        stock.load_format = "auto"
        super().__init__(stock)
        self._elsewhere: set[str] = set()

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
        self._launch = Launch.of(vllm_config)
        self._stage = own_stage(self._launch)
        self._host = self._launch.plan.assignment.placements[self._stage].host
        self._drafter = model_config is not vllm_config.model_config
        self._sliced = hasattr(model_config.hf_config, exl3.KEY)
        self._device = vllm_config.device_config.device
        stored_plain = self._drafter and self._has_plain_flash_drafter(Path(model_config.model))
        with swapped(vllm_config, quant_config=None if stored_plain else vllm_config.quant_config):
            if (kept := own_weights(vllm_config)).taken:
                return self._rebuild(vllm_config, model_config, prefix)
            model = super().load_model(vllm_config, model_config, prefix)
        kept.end_step()
        return model

    def get_external_weight_memory(self, vllm_config: Any) -> int:
        """Return the bytes of the weights that are already on the card. vLLM asks before it measures memory."""
        return own_weights(vllm_config).nbytes

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
        model = super().create_model(vllm_config, model_config, prefix)
        own_weights(vllm_config).begin_step(model)
        return model

    def _rebuild(self, vllm_config: Any, model_config: Any, prefix: str) -> torch.nn.Module:
        """Build the model around the weights that an earlier rank has left in memory."""
        with set_default_torch_dtype(model_config.dtype), torch.device(self._device), parameters_without_memory():
            model = super().create_model(vllm_config, model_config, prefix)
        own_weights(vllm_config).repeat_step(model)
        return model

    def _has_plain_flash_drafter(self, folder: Path) -> bool:
        """Return whether Flash's MTP layer is stored unquantised. NVIDIA's build has it so, and does not say so."""
        layout = self._launch.plan.layout
        if layout.family != Glm5Flash.NAME or layout.drafter or not folder.is_dir():
            return False
        shards = Shards(folder, layout)
        own = [name for name in shards.index if layer_of(shards.standard_name(name)) == sum(layout.split)]
        return bool(own) and not any("scale" in name for name in own)

    @property
    def quantises(self) -> bool:
        """Return whether this loader quantises the drafter's experts as they load."""
        return self._drafter and self._launch.plan.layout.draft_weights != "bf16"

    def get_all_weights(self, model_config: Any, model: torch.nn.Module) -> Weights:
        weights = hand_over(self._stored_weights(model_config, model), model)
        precision = self._launch.plan.layout.draft_weights
        return quantised_experts(weights, precision, self._device) if self.quantises else weights

    def _stored_weights(self, model_config: Any, model: torch.nn.Module) -> Weights:
        folder = Path(model_config.model)
        ours = folder == Path(self._launch.host_settings[self._host].model_path).expanduser() and folder.is_dir()
        shards = Shards(folder, self._launch.plan.layout) if ours else None
        if shards is None or not shards.index:
            # vLLM handles a Hugging Face id, a drafter from another folder, and weights in another format.
            return super().get_all_weights(model_config, model)
        unused = getattr(model, "is_unused_checkpoint_weight", lambda tensor: False)
        rank = get_tensor_model_parallel_rank()

        def wanted(tensor: str) -> bool:
            here = shards.in_drafter(tensor) if self._drafter else shards.in_stage(tensor, self._stage)
            return here and not unused(tensor) and is_for_rank(tensor, rank)

        outer = [tensor for tensor in shards.index if layer_of(shards.standard_name(tensor)) is None]
        elsewhere = [tensor for tensor in outer if not wanted(tensor)]
        renamer = getattr(model, "hf_to_vllm_mapper", None)
        self._elsewhere = {*elsewhere, *(renamer.apply_list(elsewhere) if renamer else ())}
        return self._read(folder, shards.index, wanted)

    def _read(self, folder: Path, index: dict[str, str], wanted: Callable[[str], bool]) -> Weights:
        """Yield the wanted tensors within this rank's part of the host's read cap, and fail if any is missing."""
        missing = {tensor for tensor in index if wanted(tensor)}
        files = sorted({index[tensor] for tensor in missing})
        # A stage's ranks read the same bytes at the same pace, so the drive sees each stage once.
        cap = self._launch.host_settings[self._host].read_mb_s
        mb_s = cap and cap / len(stages_by_host(self._launch.plan.assignment)[self._host])
        if mb_s and self._sliced:
            mb_s /= self._launch.plan.layout.tp  # Each rank reads slices of its own.
        reader, nbytes = Reader(mb_s), 0
        self.counter_before_loading_weights = began = time.perf_counter()
        for shard in files:
            entries = read_entries(folder / shard)
            with (folder / shard).open("rb") as file, safe_open(folder / shard, "pt") as tensors:
                for tensor, entry in entries.items():
                    if index.get(tensor, shard) == shard and wanted(tensor):
                        if mb_s:
                            # Read the tensor into the page cache first, or copying it would page it in uncapped.
                            deque(reader.chunks(file, entry.start, entry.end), maxlen=0)
                        yield tensor, tensors.get_tensor(tensor)
                        missing.discard(tensor)
                        nbytes += entry.nbytes
        if missing:
            # vLLM does not notice a quantised model's missing weights, and would serve whatever was in memory.
            tensor = min(missing)
            raise UserError(f"on host {self._host}, {folder / index[tensor]} lacks {tensor!r}, which the index lists")
        logger.info(
            "%s read %.1f MB in %.1f s from %d of %d shards",
            "the drafter" if self._drafter else f"stage {self._stage}",
            *(nbytes / 1e6, time.perf_counter() - began, len(files), len(set(index.values()))),
        )

    def track_weights_loading(self, model: torch.nn.Module, loaded_weights: set[str] | None, **kwargs: Any) -> None:
        # Some models build their head and last norm on every stage, and use them only on the last.
        loaded = None if loaded_weights is None else loaded_weights | self._elsewhere
        super().track_weights_loading(model, loaded, **kwargs)


register_model_loader(StageLoader.FORMAT)(StageLoader)
