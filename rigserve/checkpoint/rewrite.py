"""One source shard as a hybrid shard of the same name.

Each output tensor comes from one source tensor, so it does not matter in which shards a weight's scales lie. The
output is a stream, because the safetensors library writes only from tensors that are all in memory.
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
"""Its fp32 and int32 temporaries still fit in a core's cache."""
_RENAMED: dict[str, tuple[str, "Making"]] = {
    "weight": ("weight_packed", "copy"),
    "weight_scale_2": ("weight_global_scale", "reciprocal"),
    "input_scale": ("input_global_scale", "reciprocal"),
}

Making = Literal["copy", "reciprocal", "int8 values", "int8 scales", "shape"]


class Output(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    making: Making
    origin: str
    entry: Entry
    """The origin's."""

    @property
    def nbytes(self) -> int:
        return self.entry.nbytes if self.making == "copy" else math.prod(self.shape) * ITEM_BYTES[self.dtype]


def is_dropped(tensor: str) -> bool:
    """Scales for a per-tensor FP8 cache. The hybrid's config declares none, and our cache rows carry their own."""
    return tensor.endswith((".k_scale", ".v_scale"))


def outputs_of(tensor: str, entry: Entry, modules: Mapping[str, Module]) -> Iterator[Output]:
    name, _, part = tensor.rpartition(".")
    storage = modules[name].hybrid if name in modules else "plain"
    if storage == "int8" and part == "weight":
        rows, columns = entry.shape
        yield Output(f"{name}.weight_packed", "I32", (rows, columns // 4), "int8 values", tensor, entry)
        yield Output(f"{name}.weight_scale", "BF16", (rows, columns // INT8_GROUP), "int8 scales", tensor, entry)
        yield Output(f"{name}.weight_shape", "I64", (2,), "shape", tensor, entry)
    elif storage == "nvfp4" and part in _RENAMED:
        renamed, making = _RENAMED[part]
        yield Output(f"{name}.{renamed}", entry.dtype, entry.shape, making, tensor, entry)
    elif not is_dropped(tensor):
        yield Output(tensor, entry.dtype, entry.shape, "copy", tensor, entry)


def reciprocal(data: np.ndarray) -> np.ndarray:
    """An expert that calibration never reached can have an input scale of 0. Nothing reads it, so it becomes 1."""
    values = data.view("<f4")
    return (1 / np.where(values < np.finfo("f4").tiny, np.float32(1), values)).view(np.uint8)


class Rewrite:
    def __init__(self, path: Path, entries: Mapping[str, Entry], modules: Mapping[str, Module]) -> None:
        self.path = path
        outputs = (output for tensor, entry in entries.items() for output in outputs_of(tensor, entry, modules))
        # Widest first keeps every tensor aligned, and puts INT8 values before the scales that they leave behind.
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
        """Reads each source byte once. Holds one chunk, and the INT8 scales, which are 1/128 of their source."""
        yield self._header()
        scales: dict[str, bytearray] = {}
        for output in self.outputs:
            if output.making == "shape":
                yield np.array(output.entry.shape, "<i8").tobytes()
            elif output.making == "int8 scales":
                yield bytes(scales.pop(output.origin))
            elif output.making == "int8 values":
                yield from self._quantised(output, file, reader, scales.setdefault(output.origin, bytearray()))
            else:
                for data in reader.chunks(file, output.entry.start, output.entry.end):
                    if is_scale(output.origin, output.dtype):
                        self._refuse(scale_fault(output.origin, output.dtype, data))
                    yield reciprocal(data) if output.making == "reciprocal" else data

    def _quantised(self, output: Output, file: BinaryIO, reader: Reader, scales: bytearray) -> Iterator[np.ndarray]:
        from rigserve.checkpoint.hybrid import quantise_int8

        for data in reader.chunks(file, output.entry.start, output.entry.end, _INT8_CHUNK_BYTES):
            values, steps = quantise_int8(data, output.entry.dtype)
            self._refuse(scale_fault(output.origin, "BF16", steps) and f"{output.origin} holds a NaN or an infinity")
            scales += steps.data
            yield values

    def _refuse(self, fault: str | None) -> None:
        if fault:
            raise UserError(f"in {self.path}, {fault}; download that file again, then run this command again")
