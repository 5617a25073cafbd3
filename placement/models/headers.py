"""Reads the headers of safetensors files, which say where each tensor lies and how large it is."""

import math
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from rigserve.common.errors import UserError, file_errors
from rigserve.common.files import parse_json

MAX_HEADER_BYTES = 100_000_000
"""The safetensors format itself sets this limit."""
ITEM_BYTES = {
    **dict.fromkeys(("F64", "I64", "U64"), 8),
    **dict.fromkeys(("F32", "I32", "U32"), 4),
    **dict.fromkeys(("BF16", "F16", "I16", "U16"), 2),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "I8", "U8", "BOOL"), 1),
}

_MODULE = re.compile(r"(.*?_proj)\.")
"""A tensor's module is its name without the last part, except that an EXL3 projection has a further part, the rank."""
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


class Entry(NamedTuple):
    """One tensor of a safetensors file."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    """`start` and `end` are counted from the start of the file."""
    end: int

    @property
    def nbytes(self) -> int:
        return self.end - self.start


def _header(path: Path) -> tuple[bytes, int]:
    """Return the header's JSON and the file's size."""
    with file_errors("read", path):
        # Opening a pipe that nobody writes to would wait for ever.
        if not path.is_file():
            raise UserError(f"{path} is {'not a file' if path.exists() else 'missing'}")
        with path.open("rb") as file:
            length, size = int.from_bytes(file.read(8), "little"), path.stat().st_size
            if not 0 < length <= min(MAX_HEADER_BYTES, size - 8):
                raise UserError(f"{path} is not a safetensors file; is it a Git LFS pointer or a partial download?")
            return file.read(length), size


def _records(header: bytes, where: object) -> dict[str, Any]:
    records = parse_json(header, f"the header of {where}")
    records.pop("__metadata__", None)
    return records


def _entry(record: Any, base: int) -> Entry:
    dtype, shape, (start, end) = record["dtype"], tuple(record["shape"]), record["data_offsets"]
    if not isinstance(dtype, str) or len(shape) > 8 or any(type(n) is not int or n < 0 for n in (*shape, start, end)):
        raise ValueError
    if end < start or (dtype in ITEM_BYTES and end - start != math.prod(shape) * ITEM_BYTES[dtype]):
        raise ValueError
    return Entry(dtype, shape, base + start, base + end)


def read_entries(path: Path) -> dict[str, Entry]:
    """Return a shard's tensors in file order. Raise UserError unless they fill the file exactly."""
    return entries_in(*_header(path), path)


def entries_in(header: bytes, size: int, path: object) -> dict[str, Entry]:
    """Return the tensors of a file of `size` bytes that has this header. `path` names the file in errors."""
    records, position = _records(header, path), 8 + len(header)
    entries, name = {}, ""
    try:
        for name, record in records.items():
            entries[name] = _entry(record, position)
        entries = dict(sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)))
        for name in entries:
            if entries[name].start != position:
                raise ValueError
            position = entries[name].end
    except (KeyError, TypeError, ValueError):
        raise UserError(f"the header of {path} is damaged at {name[:80]!r}") from None
    if size != position:
        fault = "is truncated" if size < position else "is too long"
        raise UserError(f"{path} {fault}: it has {size:,} bytes, and its header describes {position:,}; copy it again")
    return entries


def stored_sizes(folder: Path) -> dict[str, int]:
    """Return the bytes of each module, scales included. Expert 0 stands for the mean expert of its layer.

    A host may hold only its own shards, so any module may be absent.
    """
    tensors: dict[str, int] = {}
    for path in sorted(path for path in folder.glob("*.safetensors") if path.is_file()):
        for name, entry in _records(_header(path)[0], path).items():
            try:
                start, end = entry["data_offsets"]
                # vLLM loads fp32 weights as 16-bit ones.
                tensors[name] = max(0, int(end - start)) // (
                    2 if entry["dtype"] == "F32" and name.endswith(".weight") else 1
                )
            except (KeyError, TypeError, ValueError, OverflowError):
                raise UserError(f"the header of {path} is damaged at {name[:80]!r}") from None
    modules: Counter[str] = Counter()
    whole = set()
    for name, size in tensors.items():
        module = match[1] if (match := _MODULE.match(name)) else name.rpartition(".")[0]
        modules[module] += size
        if name.endswith((".weight", ".weight_packed", ".qweight", ".trellis")):
            whole.add(module)
    alike = defaultdict(list)
    for module in whole:
        alike[_EXPERT.sub("0", module)].append(modules[module])
    return {module: sum(sizes) // len(sizes) for module, sizes in alike.items()}
