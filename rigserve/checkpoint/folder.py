"""A checkpoint's folder as it stands: its config, and the tensors that its shards really hold."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from rigserve.common.errors import UserError
from rigserve.common.files import parse_json, read_bytes
from rigserve.placement.models.config import MAX_CONFIG_BYTES
from rigserve.placement.models.headers import Entry, read_entries
from rigserve.placement.models.shards import CONFIG, read_index

WORK = ".rigserve-converting"
"""The sub-folder that holds a conversion until it is whole."""
MODELOPT_CONFIG = "hf_quant_config.json"


def is_unfinished(path: Path) -> bool:
    return (path / WORK).exists() and not (path / CONFIG).exists()


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_bytes(path, MAX_CONFIG_BYTES), path)


class CheckpointFolder:
    """Reads headers only. Raises `UserError` if there is no config or index; a bad shard is noted in `faults`."""

    def __init__(self, path: Path, only: Collection[str] | None = None) -> None:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder; give the one that holds the checkpoint's {CONFIG}")
        if is_unfinished(path):
            raise UserError(f"{path} is an unfinished conversion; run `rigserve checkpoint convert` again")
        self.path, self.config, self.index = path, read_json(path / CONFIG), read_index(path)
        if not self.index:
            raise UserError(f"{path} holds no safetensors weights, and no other format is supported")
        self.faults: list[str] = []
        self.shards: dict[str, dict[str, Entry]] = {}
        self.tensors: dict[str, Entry] = {}
        for shard in sorted(set(self.index.values())):
            if only is None or shard in only:
                self._add(shard)
        self.faults += [
            f"{path / shard} lacks {tensor!r}, which the index lists"
            for tensor, shard in self.index.items()
            if shard in self.shards and tensor not in self.tensors
        ]

    def _add(self, shard: str) -> None:
        try:
            self.shards[shard] = read_entries(self.path / shard)
        except UserError as error:
            self.faults.append(str(error))
            return
        for tensor, entry in self.shards[shard].items():
            # As in vLLM, a tensor that the index forgot still counts. Of two copies, the index says which does.
            if self.index.setdefault(tensor, shard) == shard:
                self.tensors[tensor] = entry

    def tensors_in(self, shard: str) -> dict[str, Entry]:
        return {tensor: entry for tensor, entry in self.shards[shard].items() if self.index[tensor] == shard}

    @property
    def quantization(self) -> dict[str, Any]:
        block = self.config.get("quantization_config")
        if not block and (self.path / MODELOPT_CONFIG).exists():
            block = read_json(self.path / MODELOPT_CONFIG).get("quantization")
        if block and not isinstance(block, dict):
            raise UserError(f"the quantization_config of {self.path} must be a JSON object")
        return block or {}

    @property
    def method(self) -> str:
        """`nvfp4` is ModelOpt's. Empty for an unquantised checkpoint."""
        block = self.quantization
        inner = block.get("quantization")
        algorithm = block.get("quant_algo") or (isinstance(inner, dict) and inner.get("quant_algo"))
        return str(algorithm or block.get("quant_method") or "").lower().replace("_", "-")[:40]
