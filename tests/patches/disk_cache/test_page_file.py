"""Tests a rank's files under damage, other fingerprints and limits."""

import os
import random
from types import SimpleNamespace

import pytest

from rigserve.patches.disk_cache.page_file import DamagedPage, Page, PageFile

PAGE_BYTES, LIMIT = 300, 4000


def opened(folder, fingerprint=b"a", limit=LIMIT):
    return PageFile(folder / "cache/card", fingerprint * 32, PAGE_BYTES, limit, sharers=2)


def contents(page):
    return random.Random(page.name).randbytes(PAGE_BYTES)


def filled(folder):
    file = opened(folder)
    pages = [Page(slot, bytes([slot]) * 32, 7) for slot in range(file.slots)]
    for part in (pages[::-3], sorted(set(pages) - set(pages[::-3]), reverse=True)):  # Both have gaps.
        file.write({page: memoryview(contents(page)) for page in part})
    file.close()
    return pages


def read(file, page):
    file.read(page, memoryview(data := bytearray(PAGE_BYTES)))
    return data


def sizes(folder):
    return sum(path.stat().st_size for path in folder.glob("cache/*"))


def test_pages_outlast_their_process_within_the_limit_and_only_their_owner_can_read_them(tmp_path):
    pages, file = filled(tmp_path), opened(tmp_path)
    assert (file.pages(), [read(file, page) for page in pages]) == (pages, list(map(contents, pages)))
    assert LIMIT - 2 * PAGE_BYTES < sizes(tmp_path) <= LIMIT
    assert sorted(path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")) == [0o600, 0o600, 0o700]


def test_a_lower_limit_keeps_the_first_slots_and_another_fingerprint_keeps_none(tmp_path):
    pages, file = filled(tmp_path), opened(tmp_path, limit=LIMIT // 2)
    assert (file.pages(), sizes(tmp_path) <= LIMIT // 2) == (pages[:5], True)
    file.close()
    assert (opened(tmp_path, b"b").pages(), sizes(tmp_path)) == ([], 32)


def test_ranks_divide_the_free_space_and_leave_some(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fstatvfs", lambda file: SimpleNamespace(f_bavail=10, f_frsize=1000))
    assert 4000 < opened(tmp_path, limit=10**9).slots * (PAGE_BYTES + 44) < 4500


def test_only_pages_that_the_kernels_readahead_would_miss_are_prefetched(tmp_path, monkeypatch):
    pages, file, advised = filled(tmp_path), opened(tmp_path), []
    monkeypatch.setattr(os, "posix_fadvise", lambda descriptor, *advice: advised.append(advice))
    file.prefetch(pages[2:6])
    file.prefetch(pages[2::-1])
    assert advised == [(slot * PAGE_BYTES, PAGE_BYTES, os.POSIX_FADV_WILLNEED) for slot in range(3)]


def test_neighbouring_pages_are_written_in_one_call_in_whatever_order_they_come(tmp_path, monkeypatch):
    runs, write = [], os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda file, run, at: runs.append(len(run)) or write(file, run, at))
    opened(tmp_path).write({Page(slot, bytes(32), 7): memoryview(bytes(PAGE_BYTES)) for slot in (8, 7, 1, 3, 2)})
    assert runs == [3, 2]


def test_two_engines_cannot_share_a_file(tmp_path):
    pages, first = filled(tmp_path), opened(tmp_path)
    with pytest.raises(BlockingIOError):
        opened(tmp_path, b"b")
    assert first.pages() == pages


@pytest.mark.parametrize("seed", range(60))
def test_after_any_damage_a_page_is_whole_or_refused(tmp_path, seed):
    rng, pages = random.Random(seed), filled(tmp_path)
    data = bytearray((path := tmp_path / f"cache/card.{rng.choice(['index', 'pages'])}").read_bytes())
    at = rng.randrange(len(data))
    data[at] ^= 1 << rng.randrange(8)
    path.write_bytes(rng.choice([data, data[:at], data[:at] + b"\xff" * (len(data) - at)]))
    file, whole = opened(tmp_path), 0
    for page in file.pages():
        try:
            assert (read(file, page), page) == (contents(pages[page.slot]), pages[page.slot])
            whole += 1
        except DamagedPage:
            continue
    assert whole < len(pages)


def test_an_entry_from_before_a_change_of_fingerprint_is_refused(tmp_path):
    pages, index = filled(tmp_path), tmp_path / "cache/card.index"
    index.write_bytes(b"b" * 32 + index.read_bytes()[32:])
    with pytest.raises(DamagedPage):
        read(opened(tmp_path, b"b"), pages[0])
