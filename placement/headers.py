"""The stored size of each module, from the headers of a folder's safetensors files."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from placement.errors import UserError
from placement.files import parse_json

MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

_MODULE = re.compile(r"(.*?(?:_proj|_mqa|\.w[123k]|\.wq_b|\.gate|embed_tokens|lm_head))\.")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


def _header(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if not 0 < length <= min(MAX_HEADER_BYTES, path.stat().st_size - 8):
                raise UserError(f"{path} is not a safetensors file; is it a Git LFS pointer or a partial download?")
            return parse_json(file.read(length), f"the header of {path}")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def stored_sizes(folder: Path) -> dict[str, int]:
    """Bytes by module name, scales included. Expert 0 stands for the mean expert of its layer.

    A host may hold only its own shards, so any module may be absent.
    """
    tensors: dict[str, int] = {}
    for path in sorted(path for path in folder.glob("*.safetensors") if path.is_file()):
        for name, entry in _header(path).items():
            if name == "__metadata__":
                continue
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
        if match := _MODULE.match(name):
            modules[match[1]] += size
            if name.endswith((".weight", ".weight_packed", ".qweight", ".trellis")):
                whole.add(match[1])
    alike = defaultdict(list)
    for module in whole:
        alike[_EXPERT.sub("0", module)].append(modules[module])
    return {module: sum(sizes) // len(sizes) for module, sizes in alike.items()}
