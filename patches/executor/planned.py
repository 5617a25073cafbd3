"""This module replaces the start-up of vLLM's Ray executor with one that follows the Plan.

vLLM's start-up assigns a host's cards in index order, gives every rank the driver's environment, and hangs unless the
driver shares a host with the lowest ranks. Stepping and shutdown remain vLLM's.
"""

import logging
import os
import tempfile
import threading
import weakref
from collections import deque
from typing import Any

import ray
from ray import cloudpickle
from vllm import envs
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2, RayWorkerHandle
from vllm.v1.executor.ray_utils import init_ray

from rigserve.patches import rebind
from rigserve.patches.executor.early import start_ranks
from rigserve.patches.executor.rank import unlink_shared_memory
from rigserve.patches.worker.progress import CauseReporter, report
from rigserve.placement.launch.pool import require_pool
from rigserve.placement.launch.settings import Launch


class PlannedExecutor(RayExecutorV2):
    """Starts the ranks. No wait here has a timeout, because the replica holds the whole start-up to a deadline."""

    def _init_executor(self) -> None:
        self.is_failed = self.shutting_down = False
        self.failure_callback = None
        self.shutdown_lock = threading.Lock()
        self._finalizer = weakref.finalize(self, self.shutdown)
        self.futures_queue: deque[Any] = deque()
        self.launch = Launch.of(self.vllm_config)
        if self.launch.on_cpu:
            rebind.apply("cpu queues")
        init_ray(address=os.environ["RAY_ADDRESS"], logging_level="WARNING", log_to_driver=False)
        logging.getLogger("vllm").addHandler(CauseReporter(self.launch))

        self.world_size = self.parallel_config.world_size
        ranks = range(self.world_size)
        node_of = ray.util.placement_group_table(self.parallel_config.placement_group)["bundles_to_node_id"]
        nodes = [node_of[bundle] for bundle in self.launch.bundles]
        colocated = [rank for rank in ranks if nodes[rank] == ray.get_runtime_context().get_node_id()]
        self.rpc_broadcast_mq = MessageQueue(
            self.world_size,
            len(colocated),
            local_reader_ranks=colocated,
            max_chunk_bytes=envs.VLLM_MQ_MAX_CHUNK_BYTES_MB << 20,
            connect_ip=ray.util.get_node_ip_address(),
        )
        self.ray_worker_handles = [
            RayWorkerHandle(actor, rank, self.launch.local_rank(rank), nodes[rank])
            for rank, actor in enumerate(start_ranks(self.launch, self.parallel_config.placement_group))
        ]
        self._wait_for_ranks([self._prepare(handle, handle.rank in colocated) for handle in self.ray_worker_handles])
        rendezvous = self._rendezvous(one_host=len(colocated) == self.world_size)
        replies = ray.get(
            [handle.actor.load.remote(handle.local_rank, rendezvous) for handle in self.ray_worker_handles]
        )
        self.response_mqs = [MessageQueue.create_from_handle(reply, 0) for reply in replies]
        unlink_shared_memory(self.rpc_broadcast_mq)

        # Ranks subscribe to the queues only once they run.
        for handle in self.ray_worker_handles:
            handle.run()
        for queue in (self.rpc_broadcast_mq, *self.response_mqs):
            queue.wait_until_ready()
        self.output_rank = self._get_output_rank()
        self._post_init_executor()
        self.start_worker_monitor()

    def determine_available_memory(self) -> list[int]:
        """Return each rank's bytes for the KV cache, and refuse to start if the plan does not fit in them.

        vLLM's own error names only the first stage that is short, and advises flags that the plan sets.
        """
        available: list[int] = super().determine_available_memory()
        # A sliding window or a recurrent state keeps less than the whole context, so those models get vLLM's error.
        if self.model_config.get_sliding_window() is None and not self.model_config.is_hybrid:
            layers = self.get_kv_cache_layer_configs()
            page_bytes = [sum(layer.spec.page_size_bytes for layer in own.values()) for own in layers]
            pages = [
                self.cache_config.num_gpu_blocks_override or nbytes // each
                for nbytes, each in zip(available, page_bytes, strict=True)
            ]
            require_pool(self.launch.plan, pages)
        return available

    def register_failure_callback(self, callback: Any) -> None:
        """Exit the process when a rank dies, which the replica sees at once.

        vLLM's callback only tells the engine's loop, which may be stuck waiting for the dead rank.
        """
        super().register_failure_callback(lambda: os._exit(1))

    def _prepare(self, handle: RayWorkerHandle, colocated: bool) -> ray.ObjectRef:
        report(self.launch, handle.rank, "starting ranks")
        arguments = {
            "vllm_config": self.vllm_config,
            "rank": handle.rank,
            "input_shm_handle": self.rpc_broadcast_mq.export_handle(),
            "is_driver_worker": self._is_driver_worker(handle.rank),
            "is_driver_node": colocated,
        }
        return handle.actor.prepare.remote(cloudpickle.dumps(arguments))

    def _wait_for_ranks(self, replies: list[ray.ObjectRef]) -> None:
        """Wait for each rank's first reply. If Ray cannot connect to a rank, its own error gives only an actor's id."""
        for rank, reply in enumerate(replies):
            try:
                ray.get(reply)
            except ray.exceptions.ActorUnavailableError:
                raise ConnectionError(
                    f"rank {rank} on host {self.launch.plan.placement_of(rank).host} does not answer. "
                    "Its process may be frozen, or a firewall may block Ray's worker ports"
                ) from None

    def _rendezvous(self, one_host: bool) -> str:
        """Return the address at which the ranks meet: a file if all are on this host, or else rank 0's TCP store."""
        if not one_host:
            return str(ray.get(self.ray_worker_handles[0].actor.open_rendezvous.remote()))
        # torch's TCP store listens on every interface, whatever address it is given.
        self._store_folder = tempfile.TemporaryDirectory(prefix="rigserve-")
        return f"file://{self._store_folder.name}/store"
