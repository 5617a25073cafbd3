"""This module copies pages to and from the host cache on the CPU engine, where the "card" is host memory too."""

import ctypes
from collections.abc import Iterator
from itertools import islice, product
from typing import Any

from vllm.v1.kv_offload.base import DevicePointers, OffloadingWorker, TransferResult


class CopyingWorker(OffloadingWorker):
    def __init__(self, pages: int) -> None:
        self._pages: list[dict[int, bytes]] = [{} for _ in range(pages)]
        """This holds each page's bytes, by layer."""
        self._finished: list[TransferResult] = []

    def _copies(self, host: Any, card: DevicePointers) -> Iterator[tuple[dict[int, bytes], int, int, int]]:
        """Yield each copy's page, layer, address and size. vLLM orders them by group, then layer, then block."""
        pages, places = iter(host.block_ids), list[tuple[int, int]]()
        for blocks, layers in zip(card.group_block_counts, card.group_data_ref_counts, strict=True):
            places += product(range(layers), islice(pages, blocks))
        for (layer, page), address, size in zip(places, card.ptrs.tolist(), card.sizes.tolist(), strict=True):
            yield self._pages[page], layer, address, size

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: Any) -> bool:
        for page, layer, address, size in self._copies(dst_spec, device_ptrs):
            page[layer] = ctypes.string_at(address, size)
        self._finished.append(TransferResult(job_id, True))
        return True

    def submit_load(self, job_id: int, src_spec: Any, device_ptrs: DevicePointers, expedited: bool = False) -> bool:
        for page, layer, address, size in self._copies(src_spec, device_ptrs):
            ctypes.memmove(address, page[layer], size)
        self._finished.append(TransferResult(job_id, True))
        return True

    def get_finished(self) -> list[TransferResult]:
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        """Return at once, because every copy is finished when it is submitted."""
