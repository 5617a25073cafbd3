"""This module keeps one rank's pages in numbered slots on disk. It needs no vLLM.

`NAME.pages` holds the slots. `NAME.index` holds a fingerprint, and then each slot's label and checksum. Nothing is
synced, and no order of writes is assumed: after a crash or a power cut, a torn page fails its checksum when it is read.
"""

import fcntl
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

NAME_BYTES = FINGERPRINT_BYTES = 32
_ENTRY = struct.Struct(f"<{NAME_BYTES}sQI")
_FREE_SHARE = 0.9
"""The cache leaves the rest of the disk's free space to others."""


class Page(NamedTuple):
    slot: int
    name: bytes
    stamp: int
    """This is the time of the write. Ranks whose stamps are equal hold parts of the same computation."""


class DamagedPage(OSError):
    """A slot does not hold the page that was written there."""


def _open_private(path: Path) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    os.fchmod(descriptor, 0o600)
    return descriptor


class PageFile:
    """Several threads may read and write at once, if they use different slots."""

    def __init__(self, stem: Path, fingerprint: bytes, page_bytes: int, limit_bytes: int, sharers: int) -> None:
        """Open the files, and empty them if they have another fingerprint. Raises `OSError`.

        They never grow beyond `limit_bytes`, nor beyond their part of the free space, which `sharers` ranks divide.
        """
        stem.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._page_bytes = page_bytes
        self._index, self._pages = (_open_private(Path(f"{stem}.{suffix}")) for suffix in ("index", "pages"))
        try:
            fcntl.flock(self._index, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.pread(self._index, FINGERPRINT_BYTES, 0) != fingerprint:
                self._keep_slots(0)
                os.pwrite(self._index, fingerprint, 0)
            disk = os.fstatvfs(self._pages)
            room = os.fstat(self._pages).st_blocks * 512 + _FREE_SHARE * disk.f_bavail * disk.f_frsize / sharers
            self.slots = max(int(min(limit_bytes, room) - FINGERPRINT_BYTES) // (page_bytes + _ENTRY.size), 0)
            self._keep_slots(self.slots)
        except OSError:
            self.close()
            raise
        self._fingerprint = fingerprint

    def _keep_slots(self, count: int) -> None:
        for descriptor, size in ((self._index, self._entry_at(count)), (self._pages, count * self._page_bytes)):
            os.ftruncate(descriptor, min(size, os.fstat(descriptor).st_size))

    @staticmethod
    def _entry_at(slot: int) -> int:
        return FINGERPRINT_BYTES + slot * _ENTRY.size

    def _entry(self, page: Page, data: memoryview) -> bytes:
        # With the fingerprint in it, the checksum also fails for an entry that a power cut has brought back.
        label = _ENTRY.pack(page.name, page.stamp, 0) + self._fingerprint
        return _ENTRY.pack(page.name, page.stamp, zlib.crc32(data, zlib.crc32(label)))

    def pages(self) -> list[Page]:
        """Return the pages that the index lists. Only `read` can tell whether one is whole."""
        table = os.pread(self._index, self.slots * _ENTRY.size, FINGERPRINT_BYTES)
        entries = _ENTRY.iter_unpack(table[: len(table) - len(table) % _ENTRY.size])
        return [Page(slot, name, stamp) for slot, (name, stamp, _) in enumerate(entries) if stamp]

    def write(self, pages: Mapping[Page, memoryview]) -> None:
        """Write each run of neighbouring slots at once, since every call takes the GIL from the model's thread."""
        for _, numbered in groupby(enumerate(sorted(pages)), key=lambda each: each[1].slot - each[0]):
            run = [page for _, page in numbered]
            written = os.pwritev(self._pages, [pages[page] for page in run], run[0].slot * self._page_bytes)
            entries = b"".join(self._entry(page, pages[page]) for page in run)
            written += os.pwrite(self._index, entries, self._entry_at(run[0].slot))
            if written != len(run) * (self._page_bytes + _ENTRY.size):
                raise DamagedPage("the disk took only part of a page")

    def prefetch(self, pages: Sequence[Page]) -> None:
        """Have the kernel start reading pages that its own readahead would miss.

        That follows only ascending slots. A full cache reuses slots in descending order, which would halve the rate.
        """
        if any(later.slot != earlier.slot + 1 for earlier, later in pairwise(pages)):
            for page in sorted(pages):
                os.posix_fadvise(self._pages, page.slot * self._page_bytes, self._page_bytes, os.POSIX_FADV_WILLNEED)

    def read(self, page: Page, data: memoryview) -> None:
        """Fill `data`, or raise `OSError`."""
        whole = os.preadv(self._pages, [data], page.slot * self._page_bytes) == self._page_bytes
        if not whole or os.pread(self._index, _ENTRY.size, self._entry_at(page.slot)) != self._entry(page, data):
            raise DamagedPage(f"slot {page.slot} does not match its checksum")

    def close(self) -> None:
        os.close(self._index)
        os.close(self._pages)
