"""Runs the manager and two ranks' workers on real files, with the calls that vLLM's connector makes.

Where there is a card, the pages are on it, and vLLM's own worker copies them.
"""

import errno
import os
import random
import threading
import time
from itertools import count

import pytest
import torch
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

from rigserve.patches.disk_cache import manager as manager_module
from rigserve.patches.disk_cache import worker as worker_module
from rigserve.patches.disk_cache.manager import DiskManager
from rigserve.patches.disk_cache.page_file import PageFile
from rigserve.patches.disk_cache.worker import DiskWorker
from tests.patches.batches import DEVICE

BLOCKS, BUFFERS, SLOTS, WIDTHS = 64, 16, 40, (48, 16, 32)
LAYERS = ([0, 1], [1, 2])
"""Each of two groups of layers uses these tensors."""
STORE = {"trigger": base.StoreTrigger.ON_COMPUTE}


def keys_of(conversation, length):
    hashes = [random.Random(f"{conversation} {place}").randbytes(32) for place in range(length)]
    return [base.make_offload_key(each, group) for group in range(2) for each in hashes]


class Rank:
    def __init__(self, folder, number):
        self.number = number
        self.tensors = [torch.zeros(BLOCKS, width, dtype=torch.int8, device=DEVICE) for width in WIDTHS]
        tensors = [base.CanonicalKVCacheTensor(each, each.shape[1]) for each in self.tensors]
        refs = [[base.CanonicalKVCacheRef(layer, WIDTHS[layer]) for layer in layers] for layers in LAYERS]
        self.caches = base.CanonicalKVCaches(tensors, refs)
        self.file = PageFile(folder / str(number), bytes(32), sum(WIDTHS), 32 + SLOTS * (sum(WIDTHS) + 44), 1)
        self.worker = DiskWorker(self.file, self.caches, BUFFERS)

    def rows(self, keys, blocks):
        """Yield each row of the keys' blocks, and the bytes that belong there."""
        for key, block in zip(keys, blocks, strict=True):
            for layer in LAYERS[base.get_offload_group_idx(key)]:
                data = bytearray(random.Random(key + bytes([layer, self.number])).randbytes(WIDTHS[layer]))
                yield self.tensors[layer][block], torch.frombuffer(data, dtype=torch.int8)

    def pointers(self, keys, blocks):
        sizes = [sum(base.get_offload_group_idx(key) == group for key in keys) for group in range(2)]
        return resolve_device_pointers(base.GPULoadStoreSpec(blocks, sizes, [0, 0]), self.caches)


class Engine:
    def __init__(self, folder):
        self.folder, self.jobs, self.ranks = folder, count(), []
        self.restart()

    def restart(self):
        for rank in self.ranks:
            rank.file.close()
        self.ranks, self.manager = [Rank(self.folder, number) for number in range(2)], DiskManager(BUFFERS)
        self.manager.restore(SLOTS, [rank.file.pages() for rank in self.ranks])

    def request(self, keys):
        context = base.ReqContext("a")
        for at, key in enumerate(keys):
            context.set_offload_key_position(key, 1 + at % (len(keys) // 2))
        self.manager.on_new_request(context)
        return context

    def succeeds(self):
        results, deadline = [], time.monotonic() + 10
        while len(results) < len(self.ranks):
            assert time.monotonic() < deadline
            results += [result.success for rank in self.ranks for result in rank.worker.get_finished()]
            time.sleep(0.0002)
        return all(results)

    def store(self, keys):
        context, succeeded = self.request(keys), True
        while keys:
            output, job = self.manager.prepare_store(keys, context, **STORE), next(self.jobs)
            if stored := output.keys_to_store:
                blocks = random.Random(job).sample(range(BLOCKS), len(stored))
                for rank in self.ranks:
                    for row, data in rank.rows(stored, blocks):
                        row[:] = data
                    rank.worker.submit_store(job, rank.pointers(stored, blocks), output.store_spec)
                    rank.worker.wait({job})
                    for tensor in rank.tensors:  # Another request now has the blocks.
                        tensor.zero_()
                self.manager.complete_store(stored, context, **STORE, success=(succeeded := self.succeeds()))
            keys = output.keys_to_retry
        self.manager.on_request_finished(context)
        return succeeded

    def load(self, keys):
        """Load what the disk has. Return how many pages that is, or None if the load fails."""
        context, job = self.request(keys), next(self.jobs)
        found = [key for key in keys if self.manager.lookup(key, context) is base.LookupResult.HIT]
        spec, blocks = self.manager.prepare_load(found, context), random.Random(job).sample(range(BLOCKS), len(found))
        for rank in self.ranks:
            rank.worker.submit_load(job, spec, rank.pointers(found, blocks))
        if succeeded := self.succeeds():
            assert all(row.cpu().equal(data) for rank in self.ranks for row, data in rank.rows(found, blocks))
        else:
            self.manager.forget(found)
        self.manager.complete_load(found, context)
        self.manager.on_request_finished(context)
        return len(found) if succeeded else None


@pytest.fixture
def engine(tmp_path):
    return Engine(tmp_path)


@pytest.mark.parametrize("seed", range(8))
def test_a_load_gives_the_right_bytes_or_fails_through_evictions_restarts_and_damage(engine, seed):
    rng, loaded = random.Random(seed), 0
    for _ in range(60):
        keys = keys_of(rng.randrange(4), rng.randint(1, 15))
        loaded += engine.load(keys) or 0
        assert engine.store(keys)
        if rng.random() < 0.1:
            with rng.choice(sorted(engine.folder.iterdir())).open("r+b") as file:
                file.seek(rng.randrange(32, 1000))
                file.write(rng.randbytes(8))
        if rng.random() < 0.2:
            engine.restart()
    assert loaded > 200


def test_the_end_of_the_oldest_conversation_goes_first_and_no_prompt_evicts_its_own_start(engine):
    for conversation, length in (("old", 10), ("new", 10), ("old", 10), ("third", 3)):
        engine.store(keys_of(conversation, length))
    assert [engine.load(keys_of(*each)) for each in (("old", 10), ("new", 10), ("new", 7))] == [20, 14, 14]
    engine.store(keys_of("long", 30))
    assert engine.load(keys_of("long", 20)) == SLOTS


def test_a_load_announces_its_scattered_pages_to_the_kernel_and_a_store_does_not(engine, monkeypatch):
    advised = []
    monkeypatch.setattr(os, "posix_fadvise", lambda file, offset, *rest: advised.append(offset // sum(WIDTHS)))
    engine.store(keys := keys_of("a", 4))  # The two groups' pages take turns in the slots.
    assert advised == []
    assert (engine.load(keys), set(advised)) == (8, set(range(8)))


def test_a_page_counts_only_if_every_rank_has_its_part_of_the_same_write(engine):
    engine.store(keys := keys_of("a", 4))
    earlier = {path: path.read_bytes() for path in engine.folder.glob("1.*")}
    engine.manager.reset_cache()
    engine.store(keys)
    for path, data in earlier.items():
        path.write_bytes(data)
    engine.restart()
    assert engine.load(keys) == 0


def test_a_damaged_prefix_fails_once_and_is_then_stored_again(engine):
    engine.store(keys := keys_of("a", 4))
    os.truncate(engine.folder / "1.pages", 100)
    assert [engine.load(keys), engine.load(keys), engine.store(keys), engine.load(keys)] == [None, 0, True, 8]


def test_a_full_disk_pauses_the_stores_and_keeps_what_it_has(engine, monkeypatch):
    def no_space(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine.store(keys_of("a", 4))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", no_space)
        assert not engine.store(keys_of("b", 4))
    engine.store(keys_of("b", 4))
    assert [engine.load(keys_of(name, 4)) for name in "ab"] == [8, 0]
    now_s = time.monotonic()
    monkeypatch.setattr(
        manager_module, "time", type("Later", (), {"monotonic": lambda: now_s + 31, "time_ns": time.time_ns})
    )
    assert (engine.store(keys_of("b", 4)), engine.load(keys_of("b", 4))) == (True, 8)


def test_a_disk_that_hangs_fails_the_load_and_its_late_bytes_never_reach_the_card(engine, monkeypatch):
    engine.store(keys_of("a", 4))
    engine.store(keys_of("b", 4))
    answers, read = threading.Event(), os.preadv
    with monkeypatch.context() as patch:
        patch.setattr(worker_module, "STALL_S", 0.1)
        patch.setattr(os, "preadv", lambda *args: answers.wait(10) and read(*args))
        assert engine.load(keys_of("a", 4)) is None
    answers.set()
    assert engine.load(keys_of("b", 4)) == 8
    for rank in engine.ranks:
        assert sum(int(tensor.any(1).sum()) for tensor in rank.tensors) == 8 * 2
