"""Rewrite one source shard as a hybrid shard of the same name.

Each output tensor comes from one source tensor, so it does not matter in which shards a weight's scales lie. The
output is streamed, because the safetensors library can write only tensors that are all in memory.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from rigserve.checkpoint.scales import is_scale, scale_fault
from rigserve.checkpoint.schema import INT8_GROUP, Module
from rigserve.common.errors import UserError
from rigserve.patches.loader.reader import Reader
from rigserve.placement.models.headers import ITEM_BYTES, Entry

_INT8_CHUNK_BYTES = 512 << 10
"""At this size, a chunk's fp32 and int32 temporaries still fit in a core's cache."""
_RENAMED: dict[str, tuple[str, "Operation"]] = {
    "weight": ("weight_packed", "copy"),
    "weight_scale_2": ("weight_global_scale", "reciprocal"),
    "input_scale": ("input_global_scale", "reciprocal"),
}

Operation = Literal["copy", "reciprocal", "int8 values", "int8 scales", "shape"]


class OutputTensor(NamedTuple):
    """This describes a tensor of the hybrid, and the operation that makes it from a source tensor."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    operation: Operation
    source_name: str
    source: Entry

    @property
    def nbytes(self) -> int:
        return self.source.nbytes if self.operation == "copy" else math.prod(self.shape) * ITEM_BYTES[self.dtype]


def is_dropped(tensor: str) -> bool:
    """Return whether this is a scale for a per-tensor FP8 KV cache, which the conversion drops.

    The hybrid's config declares no such cache, and our KV cache rows carry their own scales.
    """
    return tensor.endswith((".k_scale", ".v_scale"))


def outputs_of(tensor: str, entry: Entry, modules: Mapping[str, Module]) -> Iterator[OutputTensor]:
    """Yield the hybrid's tensors that are made from one source tensor."""
    name, _, part = tensor.rpartition(".")
    storage = modules[name].hybrid if name in modules else "plain"
    if storage == "int8" and part == "weight":
        rows, columns = entry.shape
        yield OutputTensor(f"{name}.weight_packed", "I32", (rows, columns // 4), "int8 values", tensor, entry)
        yield OutputTensor(f"{name}.weight_scale", "BF16", (rows, columns // INT8_GROUP), "int8 scales", tensor, entry)
        yield OutputTensor(f"{name}.weight_shape", "I64", (2,), "shape", tensor, entry)
    elif storage == "nvfp4" and part in _RENAMED:
        renamed, operation = _RENAMED[part]
        yield OutputTensor(f"{name}.{renamed}", entry.dtype, entry.shape, operation, tensor, entry)
    elif not is_dropped(tensor):
        yield OutputTensor(tensor, entry.dtype, entry.shape, "copy", tensor, entry)


def reciprocal(data: np.ndarray) -> np.ndarray:
    """Invert fp32 scales, given and returned as bytes.

    An expert that calibration never reached can have an input scale of 0. Nothing reads that scale, so it becomes 1.
    """
    values = data.view("<f4")
    return (1 / np.where(values < np.finfo("f4").tiny, np.float32(1), values)).view(np.uint8)


class ShardRewrite:
    """Plan an output shard from the source's header alone, so that its size is known before `stream` writes it."""

    def __init__(self, path: Path, entries: Mapping[str, Entry], modules: Mapping[str, Module]) -> None:
        self.path = path
        outputs = (output for tensor, entry in entries.items() for output in outputs_of(tensor, entry, modules))
        # The widest dtype comes first. That aligns every tensor, and puts INT8 values before their computed scales.
        self.outputs = sorted(outputs, key=lambda output: -ITEM_BYTES.get(output.dtype, 1))
        self.read_bytes = sum(entry.nbytes for tensor, entry in entries.items() if not is_dropped(tensor))
        self.tensor_bytes = sum(output.nbytes for output in self.outputs)
        self.nbytes = len(self._header()) + self.tensor_bytes

    def _header(self) -> bytes:
        records: dict[str, object] = {"__metadata__": {"format": "pt"}}
        start = 0
        for output in self.outputs:
            end = start + output.nbytes
            records[output.name] = {"dtype": output.dtype, "shape": output.shape, "data_offsets": (start, end)}
            start = end
        text = json.dumps(records, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    def stream(self, file: BinaryIO, reader: Reader) -> Iterator[bytes | np.ndarray]:
        """Yield the output file's bytes, reading each source byte once.

        Memory holds one chunk and the shard's INT8 scales, which are 1/128 the size of their source weights.
        """
        yield self._header()
        scales: dict[str, bytearray] = {}
        for output in self.outputs:
            if output.operation == "shape":
                yield np.array(output.source.shape, "<i8").tobytes()
            elif output.operation == "int8 scales":
                yield bytes(scales.pop(output.source_name))
            elif output.operation == "int8 values":
                yield from self._int8(output, file, reader, scales.setdefault(output.source_name, bytearray()))
            else:
                for data in reader.chunks(file, output.source.start, output.source.end):
                    if is_scale(output.source_name, output.dtype):
                        self._raise_if(scale_fault(output.source_name, output.dtype, data))
                    yield reciprocal(data) if output.operation == "reciprocal" else data

    def _int8(self, output: OutputTensor, file: BinaryIO, reader: Reader, scales: bytearray) -> Iterator[np.ndarray]:
        """Yield a weight's INT8 values, and append its scales to `scales`."""
        from rigserve.checkpoint.hybrid import quantise_int8

        fault = f"{output.source_name} holds a NaN or an infinity"
        for data in reader.chunks(file, output.source.start, output.source.end, _INT8_CHUNK_BYTES):
            values, steps = quantise_int8(data, output.source.dtype)
            self._raise_if(scale_fault(output.source_name, "BF16", steps) and fault)
            scales += steps.data
            yield values

    def _raise_if(self, fault: str | None) -> None:
        if fault:
            raise UserError(f"in {self.path}, {fault}; download that file again, then run this command again")
