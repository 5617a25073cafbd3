"""This module decides, in the scheduler's process, which pages the disk holds and in which slots."""

import time
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from vllm.v1.kv_offload.base import (
    LoadStoreSpec,
    LookupResult,
    OffloadingManager,
    OffloadKey,
    PrepareStoreOutput,
    ReqContext,
    RequestOffloadingContext,
    StoreTrigger,
    get_offload_group_idx,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from rigserve.patches.disk_cache.page_file import NAME_BYTES, Page

PAUSE_S = 30
"""After a failed write, as on a full disk, nothing is stored for this long."""


@dataclass
class DiskPages(LoadStoreSpec):
    pages: list[Page]


@dataclass
class _Used:
    """A request has loaded or offered these pages, which end at these positions in its prompt."""

    names: dict[bytes, int] = field(default_factory=dict)


def _name(key: OffloadKey) -> bytes:
    """A key is a block's hash, which covers its prefix and its cache salt, and then its group."""
    return bytes(key[-NAME_BYTES:].rjust(NAME_BYTES, b"\0"))


class DiskManager(OffloadingManager):
    """Evicts the least recently used page, and of one conversation the last page first."""

    def __init__(self, buffers: int) -> None:
        """Each rank can have this many pages on their way to its disk. There are no slots until `restore`."""
        self._buffers, self._slots, self._paused_until_s = buffers, 0, 0.0
        self.reset_cache()

    def reset_cache(self) -> None:
        self._stored: OrderedDict[bytes, Page] = OrderedDict()
        self._writing: dict[bytes, Page] = {}
        self._reading: dict[bytes, Page] = {}
        self._readers = Counter[bytes]()
        self._free = list(reversed(range(self._slots)))

    def restore(self, slots: int, by_rank: Sequence[Iterable[Page]]) -> int:
        """Take the pages of which every rank has its part, and return their number."""
        self._slots = slots
        self.reset_cache()
        for page in sorted(set(by_rank[0]).intersection(*by_rank[1:]), key=lambda page: (page.stamp, -page.slot)):
            if page.slot < slots:
                self._stored[page.name] = page
        taken = {page.slot for page in self._stored.values()}
        self._free = [slot for slot in self._free if slot not in taken]
        return len(taken)

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        req_context.set_state(_Used())
        return RequestOffloadingContext()

    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        """A page that is still being written is a miss, so that no request waits for a slow disk to take it."""
        return LookupResult.HIT if _name(key) in self._stored else LookupResult.MISS

    def get_load_source(self, key: OffloadKey, req_context: ReqContext) -> CacheHitSource:
        return CacheHitSource.DISK

    def _use(self, keys: Iterable[OffloadKey], req_context: ReqContext) -> None:
        positions = {_name(key): req_context.get_offload_key_position(key) or 0 for key in keys}
        req_context.get_state(_Used).names.update(positions)
        self._mark_recent(positions)

    def _mark_recent(self, names: Iterable[bytes]) -> None:
        for name in names:
            if name in self._stored:
                self._stored.move_to_end(name)

    def on_request_finished(self, req_context: ReqContext) -> None:
        positions = req_context.get_state(_Used).names
        self._mark_recent(sorted(positions, key=positions.__getitem__, reverse=True))

    def prepare_load(self, keys: Collection[OffloadKey], req_context: ReqContext) -> DiskPages:
        pages = [self._stored[_name(key)] for key in keys]
        self._use(keys, req_context)
        self._reading |= {page.name: page for page in pages}
        self._readers.update({page.name for page in pages})
        return DiskPages(pages)

    def forget(self, keys: Iterable[OffloadKey]) -> None:
        """Drop the pages of a load that has failed. Call this before `complete_load`, which frees their slots."""
        for key in keys:
            self._stored.pop(_name(key), None)

    def complete_load(self, keys: Collection[OffloadKey], req_context: ReqContext) -> None:
        for name in map(_name, keys):
            self._readers[name] -= 1
            if not self._readers[name]:
                del self._readers[name]
                page = self._reading.pop(name)
                if name not in self._stored:
                    self._free.append(page.slot)

    def prepare_store(
        self, keys: Collection[OffloadKey], req_context: ReqContext, *, trigger: StoreTrigger
    ) -> PrepareStoreOutput:
        """Give slots to as many new pages as the ranks have buffers for. vLLM offers the others again."""
        names = {key: _name(key) for key in keys}
        self._use(keys, req_context)
        known = (self._stored, self._writing, self._reading)
        new = [key for key, name in names.items() if not any(name in each for each in known)]
        if time.monotonic() < self._paused_until_s:
            new = []
        # A recurrent state is offered only once, so some buffers are kept for those.
        limit = self._buffers if trigger is StoreTrigger.ON_HANDOFF else self._buffers * 3 // 4
        by_position = sorted(new, key=lambda key: req_context.get_offload_key_position(key) or 0)
        retried = _from_first_in_each_group(names, set(by_position[max(limit - len(self._writing), 0) :]))
        stamp, taken = time.time_ns(), {}
        for key in by_position:
            if key not in retried and (slot := self._take_slot(req_context)) is not None:
                taken[key] = self._writing[names[key]] = Page(slot, names[key], stamp)
        stored = [key for key in new if key in taken]
        return PrepareStoreOutput(stored, DiskPages([taken[key] for key in stored]), [], list(retried))

    def _take_slot(self, req_context: ReqContext) -> int | None:
        """Return None if that would evict the request's own prefix, without which its later pages are of no use."""
        if self._free:
            return self._free.pop()
        oldest = next((name for name in self._stored if name not in self._reading), None)
        if oldest is None or oldest in req_context.get_state(_Used).names:
            return None
        return self._stored.pop(oldest).slot

    def complete_store(
        self, keys: Collection[OffloadKey], req_context: ReqContext, *, trigger: StoreTrigger, success: bool = True
    ) -> None:
        pages = [self._writing.pop(_name(key)) for key in keys]
        if success:
            self._stored.update((page.name, page) for page in reversed(pages))
        else:
            self._free += [page.slot for page in pages]
            self._paused_until_s = time.monotonic() + PAUSE_S


def _from_first_in_each_group(keys: Iterable[OffloadKey], marked: set[OffloadKey]) -> dict[OffloadKey, None]:
    """Return each group's keys from its first marked one on, which is what vLLM requires of keys to retry."""
    groups, found = set[int](), dict[OffloadKey, None]()
    for key in keys if marked else ():
        if key in marked or get_offload_group_idx(key) in groups:
            groups.add(get_offload_group_idx(key))
            found[key] = None
    return found
