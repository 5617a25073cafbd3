"""This module holds memory that a file descriptor keeps alive, on a card or on the host."""

import mmap
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from vllm.model_executor.model_loader.weight_cache.ipc_backends.serial_utils import SharedFileDescriptor
from vllm.model_executor.model_loader.weight_cache.ipc_backends.vmm_ipc import VmmAllocation

_BLOCK_BYTES = 512 << 20
"""Smaller storages share a block until it is this full. A block is held twice while it is filled."""
_ALIGNMENT = 512


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def checksum(data: Tensor) -> int:
    """Return a sum of the bytes `data`, which finds stray writes and needs no memory of its own."""
    whole = len(data) // 8 * 8
    return int(data[:whole].view(torch.int64).sum()) + int(data[whole:].sum())


class Block(NamedTuple):
    descriptor: SharedFileDescriptor
    data: Tensor
    """These bytes stay mapped while any tensor uses them."""

    @classmethod
    def open(cls, nbytes: int, device: torch.device, descriptor: SharedFileDescriptor | None = None) -> "Block":
        """Map the memory that `descriptor` stands for, or else new memory."""
        if device.type == "cuda":
            allocation = VmmAllocation(nbytes, device.index, descriptor)
            return cls(descriptor or allocation.fd, allocation.tensor())
        if descriptor is None:
            descriptor = SharedFileDescriptor(os.memfd_create("rigserve-weights"))
            os.ftruncate(descriptor.fileno(), nbytes)
        return cls(descriptor, torch.frombuffer(mmap.mmap(descriptor.fileno(), nbytes), dtype=torch.uint8))

    def storage(self, start: int, end: int) -> UntypedStorage:
        return self.data.untyped_storage()[start:end]


class Place(NamedTuple):
    block: int
    start: int
    end: int


def _places(sizes: Mapping[int, int]) -> Iterator[tuple[int, Place]]:
    """Give each storage a place. The largest come first, since moving them frees room for the rest."""
    block = start = 0
    for number in sorted(sizes, key=sizes.__getitem__, reverse=True):
        yield number, Place(block, start, start + sizes[number])
        start += -(-sizes[number] // _ALIGNMENT) * _ALIGNMENT
        if start >= _BLOCK_BYTES:
            block, start = block + 1, 0


def move_into_blocks(
    storages: Mapping[int, UntypedStorage], device: torch.device
) -> tuple[list[Block], dict[int, Place]]:
    """Move the storages' bytes into new blocks. Every tensor stays valid, also if this fails part of the way."""
    places, blocks = dict(_places({number: each.nbytes() for number, each in storages.items()})), []
    for index, nbytes in {place.block: place.end for place in places.values()}.items():
        torch.cuda.empty_cache()
        blocks.append(block := Block.open(nbytes, device))
        for number, place in places.items():
            if place.block == index:
                block.data[place.start : place.end] = bytes_of(storages[number])
                # The swap also reaches views that no attribute of the model names.
                storages[number]._swap_data_ptr_(block.storage(place.start, place.end))
    torch.cuda.empty_cache()
    return blocks, places
