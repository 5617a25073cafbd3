"""This module gives the host cache the same number of pages on every rank.

vLLM takes a size in bytes, which each process divides by its own stage's page size. A stage with more layers than
the first would then have fewer pages than the scheduler hands out.
"""

from dataclasses import replace
from typing import Any

from vllm.platforms import current_platform
from vllm.utils.math_utils import cdiv, round_up
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class PagedSpec(CPUOffloadingSpec):
    """Takes the host cache's size in tokens, and converts it to pages and then to bytes for this rank.

    A page holds one of vLLM's blocks, so recurrent states take their pages from the same number.
    """

    def __init__(self, config: Any) -> None:
        given, parallel = config.extra_config, config.parallel
        pages = cdiv(given["tokens"], config.groups[0].tokens_per_block)
        page_bytes = round_up(config.worker_kv_bytes_per_block, self.BLOCK_SIZE_ALIGNMENT) * parallel.world_size
        # vLLM checks /dev/shm for room, as if every rank were on this host.
        parallel = replace(parallel, local_world_size=given["ranks_on_host"][parallel.rank])
        sized = {**given, "cpu_bytes_to_use": pages * page_bytes}
        super().__init__(replace(config, extra_config=sized, parallel=parallel))
        self.num_chunks = pages

    def get_worker(self, kv_caches: Any) -> Any:
        if not current_platform.is_cpu():
            return super().get_worker(kv_caches)
        from rigserve.patches.cpu.host_cache import CopyingWorker

        return CopyingWorker(kv_caches, self.num_chunks)
