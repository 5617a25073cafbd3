"""This module takes a rank's weights from its host's keeper, or else prepares them to be kept."""

import gc
import os
import pickle
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage
from vllm.logger import init_logger
from vllm.model_executor.model_loader.weight_cache.ipc_backends.serial_utils import SharedFileDescriptor

from rigserve.common import descriptors
from rigserve.patches.fingerprint import fingerprint
from rigserve.patches.kept_weights.blocks import Block, Place, checksum, move_into_blocks
from rigserve.patches.kept_weights.changes import LARGE_BYTES, Snapshot, repeat
from rigserve.placement.launch.settings import Launch

logger = init_logger("vllm.rigserve")  # Only loggers under "vllm" reach its log.

_STAND_IN_BYTES = 16
_MOST_COPIED_BYTES = 16 << 20


class _Manifest(NamedTuple):
    records: list[bytes]
    """Each holds the changes of one step of loading."""
    places: dict[int, Place]
    """A storage has no place if a later step dropped it, as the drafter's own embedding is dropped."""
    blocks: list[tuple[int, int]]
    """Each block has a size and a checksum."""


class KeptWeights:
    """A rank either repeats each step of loading from a manifest, or runs and records it.

    A failure to keep the weights never stops a start. The keeper has them only while they are known to have served: a
    rank takes them away, and hands them over once it has warmed up. So a start that fails leads to a real load.
    """

    def __init__(self, store: str | None, rank: int, fingerprint: bytes, device: torch.device) -> None:
        self._store, self._rank, self._fingerprint, self._device = store, rank, fingerprint, device
        self._manifest = _Manifest([], {}, [])
        self._blocks: list[Block] = []
        self._storages: list[weakref.ref[UntypedStorage]] = []
        self._numbers: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._snapshot: Snapshot | None = None
        self._steps_repeated = 0
        self.taken = False
        """If true, the weights were already in memory, and the steps are to be repeated."""
        if store:
            try:
                self._take(store)
            except Exception as error:
                logger.warning("Rank %d reads the checkpoint again: %s", rank, error)

    @property
    def nbytes(self) -> int:
        return sum(len(block.data) for block in self._blocks)

    def _take(self, store: str) -> None:
        if not (held := [*map(SharedFileDescriptor, descriptors.take(store, self._rank))]):
            return
        with os.fdopen(held[0].fileno(), "rb", closefd=False) as file:
            file.seek(0)
            if file.read(len(self._fingerprint)) != self._fingerprint:
                raise ValueError("the checkpoint, the plugin or the host's settings have changed")
            manifest: _Manifest = pickle.load(file)
        blocks = []
        for descriptor, (nbytes, expected) in zip(held[1:], manifest.blocks, strict=True):
            blocks.append(Block.open(nbytes, self._device, descriptor))
            if checksum(blocks[-1].data) != expected:
                raise ValueError("something has written to the weights in memory")
        self._manifest, self._blocks, self.taken = manifest, blocks, True

    @contextmanager
    def _or_give_up(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._store = self._snapshot = None
            logger.warning("Rank %d cannot keep its weights for a restart: %r", self._rank, error)

    def begin_step(self, model: torch.nn.Module) -> None:
        if self._store:
            with self._or_give_up():
                self._snapshot = Snapshot(model)

    def end_step(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            with self._or_give_up():
                self._manifest.records.append(snapshot.record(self._number_of))

    def _number_of(self, storage: UntypedStorage) -> int | None:
        # Host memory that is mapped into a card's addresses looks like the card's own, but cannot be resized.
        elsewhere = storage.device != self._device or (storage.is_cuda and not storage.resizable())
        if elsewhere and storage.device.type != "meta" and storage.nbytes() >= _MOST_COPIED_BYTES:
            raise ValueError("some of them are in the host's memory")
        if elsewhere or storage.nbytes() < LARGE_BYTES:
            return None
        if storage not in self._numbers:
            self._numbers[storage] = len(self._storages)
            self._storages.append(weakref.ref(storage))
        return self._numbers[storage]

    def repeat_step(self, model: torch.nn.Module) -> None:
        repeat(self._manifest.records[self._steps_repeated], model, self._storage_of)
        self._steps_repeated += 1

    def _storage_of(self, number: int) -> UntypedStorage:
        if place := self._manifest.places.get(number):
            return self._blocks[place.block].storage(place.start, place.end)
        stand_in = UntypedStorage(_STAND_IN_BYTES, device=self._device)
        self._storages.append(weakref.ref(stand_in))
        return stand_in

    def finish_loading(self) -> None:
        """Call this after the last step. It moves loaded weights into memory that can be kept."""
        gc.collect()
        alive = {number: storage for number, held in enumerate(self._storages) if (storage := held()) is not None}
        if self.taken:
            if alive or self._steps_repeated != len(self._manifest.records):
                raise RuntimeError("the model was not built as the one whose weights were kept")
            logger.info("Rank %d took %.1f MB of weights that had stayed in memory", self._rank, self.nbytes / 1e6)
        elif self._store:
            with self._or_give_up():
                self._blocks, places = move_into_blocks(alive, self._device)
                sums = [(len(block.data), checksum(block.data)) for block in self._blocks]
                self._manifest = self._manifest._replace(places=places, blocks=sums)

    def hand_over(self) -> None:
        """Give the keeper its own hold on the weights. This rank goes on using them."""
        if self._store:
            with self._or_give_up(), os.fdopen(os.memfd_create("rigserve-manifest"), "wb") as file:
                file.write(self._fingerprint + pickle.dumps(self._manifest))
                file.flush()
                held = [file.fileno(), *(block.descriptor.fileno() for block in self._blocks)]
                descriptors.put(self._store, self._rank, held)
        self._manifest.records.clear()


_own: KeptWeights | None = None
_own_store: str | None = None


def keep_weights_in(store: str | None) -> None:
    """Name this process's store. Without one, its weights are not kept."""
    global _own_store
    _own_store = store


def own_weights(vllm_config: Any) -> KeptWeights:
    """Return this process's KeptWeights. The first call asks the keeper, so make it once the rank is on its card."""
    global _own
    if _own is None:
        launch, rank = Launch.of(vllm_config), torch.distributed.get_rank()
        device = torch.device("cpu") if launch.on_cpu else torch.device("cuda", torch.cuda.current_device())
        facts = {"device": device, "env": launch.host_settings_of(rank).env}
        _own = KeptWeights(_own_store, rank, fingerprint(vllm_config, rank, **facts) if _own_store else b"", device)
    return _own
