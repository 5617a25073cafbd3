"""This module moves a rank's pages between its card and its disk, through a fixed number of buffers in host memory.

vLLM's own worker makes the copies to and from the card, and threads read and write the disk. The thread that runs the
model never waits for the disk.
"""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch
from vllm.logger import init_logger
from vllm.v1.kv_offload.base import CanonicalKVCaches, DevicePointers, OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec

from rigserve.patches.disk_cache.manager import DiskPages
from rigserve.patches.disk_cache.page_file import Page, PageFile

STALL_S = 30
"""If the disk finishes no page for this long, every job fails, and its request is prefilled."""
_THREADS = 4
_MAX_BATCH_PAGES = 64
"""A batch is written in one system call, which takes a limited number of buffers and must end within `STALL_S`."""
logger = init_logger("vllm.rigserve")


@dataclass(eq=False)
class _Job:
    id: int
    pages: list[Page]
    pointers: DevicePointers
    is_load: bool
    begun: int = 0
    """This many of its pages have been put into batches."""
    unfinished: int = 0
    """This many of its batches are open."""
    failed: bool = False


@dataclass(eq=False)
class _Batch:
    """Some of a job's pages with their buffers. They are first read and then copied, or copied and then written."""

    job: _Job
    start: int
    buffers: list[int]
    pages: list[Page] = field(init=False)

    def __post_init__(self) -> None:
        self.pages = self.job.pages[self.start : self.start + len(self.buffers)]


def pointers_of(pointers: DevicePointers, start: int, stop: int) -> DevicePointers:
    """Return the pointers of some of a job's blocks. vLLM orders them by group, then layer, then block."""
    chosen, counts, first_block, first_pointer = [], [], 0, 0
    for blocks, layers in zip(pointers.group_block_counts, pointers.group_data_ref_counts, strict=True):
        own = np.arange(max(start - first_block, 0), min(stop - first_block, blocks))
        chosen.append((first_pointer + blocks * np.arange(layers)[:, None] + own).ravel())
        counts.append(len(own))
        first_block, first_pointer = first_block + blocks, first_pointer + blocks * layers
    places, layers = np.concatenate(chosen), pointers.group_data_ref_counts
    return DevicePointers(pointers.ptrs[places], pointers.sizes[places], tuple(counts), layers, (0,) * len(counts))


def copier_for(kv_caches: CanonicalKVCaches, buffers: int) -> tuple[OffloadingWorker, torch.Tensor]:
    """Return a worker that copies pages between the card and host memory, and that memory, with a page in each row.

    vLLM would keep each layer's part apart. A checksum of each part would then release the GIL, and wait for it again.
    """
    if kv_caches.tensors[0].tensor.is_cpu:
        from rigserve.patches.cpu.host_cache import CopyingWorker

        parts = (copier := CopyingWorker(kv_caches, 1)).host_tensors
    else:
        from vllm.v1.kv_offload.cpu.gpu_worker import CPUOffloadingWorker

        parts = (copier := CPUOffloadingWorker(kv_caches, 1, 1))._store_handler.cpu_tensors  # Loads use this list too.
    widths = [part.shape[1] for part in parts]
    rows = torch.zeros(buffers, sum(widths), dtype=torch.int8, device="cpu", pin_memory=parts[0].is_pinned())
    parts[:] = rows.split(widths, dim=1)
    return copier, rows


class DiskWorker(OffloadingWorker):
    def __init__(self, file: PageFile, kv_caches: CanonicalKVCaches, buffers: int) -> None:
        """Stores get this many buffers of a page each, and loads get as many again."""
        self._file, (self._copier, rows) = file, copier_for(kv_caches, 2 * buffers)
        self._buffers = [row.data for row in rows.numpy()]
        self._free = {False: list(range(buffers)), True: list(range(buffers, 2 * buffers))}
        """These are the free buffers, by whether they are for loads."""
        self._batch_pages = max(min(buffers // (2 * _THREADS), _MAX_BATCH_PAGES), 1)
        self._threads, self._copy_ids = ThreadPoolExecutor(_THREADS, "rigserve-disk-cache"), count()
        self._jobs: dict[int, _Job] = {}
        self._unread: deque[_Job] = deque()
        self._copying: dict[int, _Batch] = {}
        self._on_disk: dict[Future[None], _Batch] = {}
        self._progress_s = 0.0

    def submit_store(self, job_id: int, device_ptrs: DevicePointers, dst_spec: DiskPages) -> bool:
        job = self._add(_Job(job_id, dst_spec.pages, device_ptrs, is_load=False))
        # The manager never gives out more than there are buffers, unless a hung disk has kept some.
        job.failed = len(job.pages) > len(self._free[False])
        while not job.failed and job.begun < len(job.pages):
            self._copy(self._next_batch(job))
        return True

    def submit_load(
        self, job_id: int, src_spec: DiskPages, device_ptrs: DevicePointers, expedited: bool = False
    ) -> bool:
        self._unread.append(self._add(_Job(job_id, src_spec.pages, device_ptrs, is_load=True)))
        self._start_reads()
        return True

    def _add(self, job: _Job) -> _Job:
        if not self._jobs:
            self._progress_s = time.monotonic()
        self._jobs[job.id] = job
        return job

    def _next_batch(self, job: _Job) -> _Batch:
        free = self._free[job.is_load]
        size = min(self._batch_pages, len(job.pages) - job.begun, len(free))
        batch = _Batch(job, job.begun, [free.pop() for _ in range(size)])
        job.begun, job.unfinished = job.begun + size, job.unfinished + 1
        return batch

    def _start_reads(self) -> None:
        while self._unread and self._free[True]:
            job = self._unread.popleft()
            if not job.failed and job.begun < len(job.pages):
                self._use_disk(self._next_batch(job))
                self._unread.append(job)  # Loads take turns, so a short one is not held up by a long one.

    def _copy(self, batch: _Batch) -> None:
        self._copying[copy_id := next(self._copy_ids)] = batch
        pointers = pointers_of(batch.job.pointers, batch.start, batch.start + len(batch.buffers))
        if batch.job.is_load:
            self._copier.submit_load(copy_id, CPULoadStoreSpec(batch.buffers), pointers)
        else:
            self._copier.submit_store(copy_id, pointers, CPULoadStoreSpec(batch.buffers))

    def _use_disk(self, batch: _Batch) -> None:
        pages = {page: self._buffers[buffer] for page, buffer in zip(batch.pages, batch.buffers, strict=True)}

        def read() -> None:
            self._file.prefetch(batch.pages)
            for page, data in pages.items():
                if not batch.job.failed:
                    self._file.read(page, data)
                    self._progress_s = time.monotonic()

        def write() -> None:
            if not batch.job.failed:
                self._file.write(pages)
                self._progress_s = time.monotonic()

        self._on_disk[self._threads.submit(read if batch.job.is_load else write)] = batch

    def _end(self, batch: _Batch) -> None:
        batch.job.unfinished -= 1
        self._free[batch.job.is_load] += batch.buffers

    def _fail(self, job: _Job, cause: object) -> None:
        if not job.failed:
            logger.warning("The disk cache could not %s a prefix: %s", "load" if job.is_load else "store", cause)
        job.failed = True

    def _advance(self) -> None:
        for future in [each for each in self._on_disk if each.done()]:
            batch = self._on_disk.pop(future)
            if error := future.exception():
                self._fail(batch.job, error)
            if batch.job.is_load and not batch.job.failed:
                self._copy(batch)
            else:
                self._end(batch)
        for result in self._copier.get_finished():
            batch = self._copying.pop(result.job_id)
            if not result.success:
                self._fail(batch.job, "the copy failed")
            if batch.job.is_load or batch.job.failed:
                self._end(batch)
            else:
                self._use_disk(batch)
        self._start_reads()

    def get_finished(self) -> list[TransferResult]:
        """A failed job ends once nothing touches its blocks on the card. Its threads may still hang on the disk."""
        if not self._jobs:
            return []
        if not any(not future.done() for future in self._on_disk):
            self._progress_s = time.monotonic()  # The disk is not what the jobs have been waiting for.
        self._advance()
        if time.monotonic() - self._progress_s > STALL_S:
            for job in self._jobs.values():
                self._fail(job, f"the disk has not answered for {STALL_S} s")
        copying = {batch.job for batch in self._copying.values()}
        ended = [
            job
            for job in self._jobs.values()
            if job not in copying and (job.failed or (job.begun == len(job.pages) and not job.unfinished))
        ]
        return [TransferResult(self._jobs.pop(job.id).id, not job.failed) for job in ended]

    def wait(self, job_ids: set[int]) -> None:
        """Return once these jobs no longer touch their blocks, which vLLM is about to reuse."""
        for job in self._jobs.values():
            job.failed |= job.is_load and job.id in job_ids
        self._copier.wait({copy_id for copy_id, batch in self._copying.items() if batch.job.id in job_ids})

    def shutdown(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._copier.shutdown()
