"""This module copies pages to and from host memory on the CPU engine, where the "card" is host memory too."""

import ctypes
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

import torch
from vllm.v1.kv_offload.base import CanonicalKVCaches, DevicePointers, OffloadingWorker, TransferResult


class CopyingWorker(OffloadingWorker):
    def __init__(self, kv_caches: CanonicalKVCaches, pages: int) -> None:
        self.host_tensors = [torch.empty(pages, each.page_size_bytes, dtype=torch.int8) for each in kv_caches.tensors]
        """As in vLLM's worker for a card, each of the cache's tensors has one here, with a row for each page."""
        self._layers_by_group = kv_caches.group_data_refs
        self._finished: list[TransferResult] = []

    def _copies(self, host: Any, card: DevicePointers) -> Iterator[tuple[int, int, int]]:
        """Yield each copy's two addresses and its size. vLLM orders them by group, then layer, then block."""
        pages, rows = iter(host.block_ids.tolist()), list[int]()
        for blocks, layers in zip(card.group_block_counts, self._layers_by_group, strict=True):
            places = product(layers, islice(pages, blocks))
            rows += [self.host_tensors[layer.tensor_idx][page].data_ptr() for layer, page in places]
        return zip(rows, card.ptrs.tolist(), card.sizes.tolist(), strict=True)

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: Any) -> bool:
        for in_host, on_card, size in self._copies(dst_spec, device_ptrs):
            ctypes.memmove(in_host, on_card, size)
        self._finished.append(TransferResult(job_id, True))
        return True

    def submit_load(self, job_id: int, src_spec: Any, device_ptrs: DevicePointers, expedited: bool = False) -> bool:
        for in_host, on_card, size in self._copies(src_spec, device_ptrs):
            ctypes.memmove(on_card, in_host, size)
        self._finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self) -> list[TransferResult]:
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        """Return at once, because every copy is finished when it is submitted."""
