"""Read a checkpoint's config, and find the tensors that its shards really hold."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from rigserve.common.errors import UserError
from rigserve.common.files import parse_json, read_bytes
from rigserve.placement.models.config import MAX_CONFIG_BYTES, config_from_folder
from rigserve.placement.models.headers import Entry, read_entries
from rigserve.placement.models.quantization import method_of
from rigserve.placement.models.shards import CONFIG, read_index

WORK_FOLDER = ".rigserve-converting"
"""This sub-folder holds a conversion's files until they are all written."""


def is_unfinished(path: Path) -> bool:
    """Return whether the folder holds a conversion that is still running or was interrupted."""
    return (path / WORK_FOLDER).exists() and not (path / CONFIG).exists()


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_bytes(path, MAX_CONFIG_BYTES), path)


class CheckpointFolder:
    """Read a folder's config, index and shard headers, but no tensor data. `only` limits the shards that are read.

    A missing config, or a folder with no weights, raises UserError. A bad shard is recorded in `faults` instead.
    `index` stands in for that of a folder which has neither one nor any shard.
    """

    def __init__(self, path: Path, only: Collection[str] | None = None, index: dict[str, str] | None = None) -> None:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder; give the one that holds the checkpoint's {CONFIG}")
        if is_unfinished(path):
            raise UserError(f"{path} is an unfinished conversion; run `rigserve checkpoint convert` again")
        self.path, self.config, self.index = path, read_json(path / CONFIG), read_index(path) or index or {}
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

    def read_entries(self, shard: str) -> dict[str, Entry]:
        return read_entries(self.path / shard)

    def _add(self, shard: str) -> None:
        try:
            self.shards[shard] = self.read_entries(shard)
        except UserError as error:
            self.faults.append(str(error))
            return
        for tensor, entry in self.shards[shard].items():
            # As in vLLM, a tensor that the index omits still counts. If two shards hold one, the index decides.
            if self.index.setdefault(tensor, shard) == shard:
                self.tensors[tensor] = entry

    def tensors_in(self, shard: str) -> dict[str, Entry]:
        """Return a shard's tensors, leaving out any that the index assigns to another shard."""
        return {tensor: entry for tensor, entry in self.shards[shard].items() if self.index[tensor] == shard}

    @property
    def quantization(self) -> dict[str, Any]:
        """Return the quantisation block as the planner finds it, or an empty dict."""
        # `self.config` must stay exactly as config.json has it, because the fingerprint hashes it.
        block = config_from_folder(self.path).get("quantization_config")
        if block and not isinstance(block, dict):
            raise UserError(f"the quantization_config of {self.path} must be a JSON object")
        return block or {}

    @property
    def method(self) -> str:
        return method_of(self.quantization)
