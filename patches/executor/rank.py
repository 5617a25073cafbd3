"""This module holds the Ray actor for one rank. It imports neither torch nor vLLM until the rank's cards are set."""

import os
import pickle
from typing import Any

from rigserve.common.imports import without_gc


class Rank:
    """Wraps vLLM's worker process. The executor calls `prepare`, `load` and `run`, in that order."""

    def __init__(self, visible_cards: str, worker_class: str) -> None:
        """Import the worker as vLLM later would, which takes most of a rank's start."""
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_cards
        with without_gc():
            from vllm.plugins import load_general_plugins
            from vllm.utils.import_utils import resolve_obj_by_qualname

            load_general_plugins()
            for name in (worker_class, "vllm.v1.executor.ray_executor_v2.RayWorkerProc"):
                resolve_obj_by_qualname(name)

    def prepare(self, arguments: bytes) -> None:
        from vllm.v1.executor.ray_executor_v2 import RayWorkerProc

        self.process = RayWorkerProc(**pickle.loads(arguments))

    def open_rendezvous(self) -> str:
        return str(self.process.create_dist_init_method())

    def load(self, local_rank: int, rendezvous: str) -> Any:
        """Join the other ranks, load the weights, and return the handle of this rank's reply queue."""
        self.process.initialize_worker(local_rank, {}, rendezvous)
        return self.process.wait_for_init()["handle"]

    def run(self) -> None:
        """Serve steps until shutdown. Call it once the engine has opened the reply queue."""
        from vllm.distributed import get_tp_group

        for queue in (self.process.worker_response_mq, get_tp_group().mq_broadcaster):
            unlink_shared_memory(queue)
        self.process.run()


def unlink_shared_memory(queue: Any) -> None:
    """Remove a queue's name from /dev/shm, where a killed process would leave it. Every reader must have mapped it."""
    if queue is not None and queue.buffer is not None and queue.buffer.is_creator:
        queue.buffer.shared_memory.unlink()
        queue.buffer.is_creator = False
