"""This module extends vLLM's offloading connector with a disk that outlasts the engine, below any host cache."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.logger import init_logger
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_offload.base import OffloadingSpec, OffloadingWorker

from rigserve.common.files import state_folder
from rigserve.patches.disk_cache.fingerprint import fingerprint_of
from rigserve.patches.disk_cache.manager import DiskManager
from rigserve.patches.disk_cache.page_file import Page, PageFile
from rigserve.patches.disk_cache.worker import DiskWorker, copier_for
from rigserve.placement.launch.settings import DISK_CACHE_VARIABLE, Launch

logger = init_logger("vllm.rigserve")


@dataclass
class Inventory(KVConnectorHandshakeMetadata):
    """A rank tells the scheduler what its disk holds. With no slots, the disk cache is off."""

    slots: int = 0
    pages: list[Page] = field(default_factory=list)


def _file_stem(launch: Launch, rank: int) -> Path:
    """Name the files after the rank's card, so that the next engine on that card reuses or replaces them."""
    folder = Path(os.environ.get(DISK_CACHE_VARIABLE) or state_folder() / "kv-cache").expanduser()
    placement = launch.plan.placement_of(rank)
    card = launch.uuid_of(rank) or f"{quote(placement.host, safe='')}-{placement.gpus[rank % launch.plan.layout.tp]}"
    return folder / (card if launch.ranks_on_card(rank) == 1 else f"{card}-{rank}")


class DiskSpec(OffloadingSpec):
    vllm_config: Any
    """The connector sets this on a rank."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        groups = config.groups
        self._buffers = cdiv(self.extra_config["buffer_tokens"], groups[0].tokens_per_block) + 4 * len(groups)
        self._manager, self.inventory = DiskManager(self._buffers), Inventory()

    def get_manager(self) -> DiskManager:
        return self._manager

    def get_worker(self, kv_caches: Any) -> OffloadingWorker:
        """If the disk cannot be used, the engine serves without it, and the worker that this returns gets no job."""
        launch, rank = Launch.of(self.vllm_config), self.config.parallel.rank
        part_bytes, sharers = [each.page_size_bytes for each in kv_caches.tensors], launch.ranks_on_host(rank)
        stem, limit_bytes = _file_stem(launch, rank), launch.plan.layout.disk_cache_bytes // sharers
        try:
            fingerprint = fingerprint_of(self.vllm_config, rank, part_bytes)
            file = PageFile(stem, fingerprint, sum(part_bytes), limit_bytes, sharers)
            self.inventory = Inventory(file.slots, file.pages())
        except OSError as error:
            logger.warning("The disk cache is off, since %s cannot be used: %s", stem, error.strerror)
            return copier_for(kv_caches, 1)[0]
        return DiskWorker(file, kv_caches, self._buffers)


class DiskConnector(OffloadingConnector):
    def register_kv_caches(self, kv_caches: Any) -> None:
        self.connector_worker.spec.vllm_config = self._vllm_config
        super().register_kv_caches(kv_caches)

    def get_handshake_metadata(self) -> Inventory:
        inventory, self.connector_worker.spec.inventory = self.connector_worker.spec.inventory, Inventory()
        return inventory

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Inventory]) -> None:
        assert len(metadata) == self._vllm_config.parallel_config.world_size, "every rank sends an inventory"
        slots = min(each.slots for each in metadata.values())
        pages = self.scheduler.manager.restore(slots, [each.pages for each in metadata.values()])
        logger.info("The disk cache has room for %d pages, and holds %d", slots, pages)

    def update_connector_output(self, connector_output: Any) -> None:
        """Forget the pages of a failed load, so that the prefill which follows stores them again."""
        for job_id in getattr(connector_output.kv_connector_worker_meta, "failed_jobs", ()):
            if (job := self.scheduler._job_statuses.get(job_id)) and not job.is_store:
                self.scheduler.manager.forget(job.keys)
        super().update_connector_output(connector_output)

    def get_kv_connector_stats(self) -> None:
        """Discard the transfers' statistics, whose names are the host cache's. vLLM still counts the hits."""
        super().get_kv_connector_stats()

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> None:
        return None


class LongestHitConnector(MultiConnector):
    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        """Load from the cache that has the most. vLLM takes the first that has any, and prefills the rest."""
        hits = [each.get_num_new_matched_tokens(request, num_computed_tokens) for each in self._connectors]
        if any(tokens is None for tokens, _ in hits):
            return None, False
        best = max(range(len(hits)), key=lambda index: hits[index][0])
        self._requests_to_connector[request.request_id] = best
        return hits[best]
