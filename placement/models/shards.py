"""Works out which files of a checkpoint each stage needs."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from rigserve.common.errors import UserError, file_errors
from rigserve.common.files import parse_json, read_bytes
from rigserve.placement.models.config import MAX_CONFIG_BYTES
from rigserve.placement.models.headers import read_entries
from rigserve.placement.models.recognise import planned_family
from rigserve.placement.plan import Assignment, Layout

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
MANIFEST = "rigserve-manifest.json"
MAX_INDEX_BYTES = 128 << 20
"""GLM-5.3's index is about a fifth of this size."""
MAX_COMPANION_BYTES = 256 << 20

_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def is_plain_name(name: object) -> bool:
    """Return whether a file name stays inside its folder, and fits on one line of a list."""
    return (
        isinstance(name, str)
        and name.isprintable()
        and "/" not in name
        and not name.startswith(".")
        and 0 < len(name.encode()) <= 240
    )


def layer_of(tensor: str) -> int | None:
    return int(match[1]) if (match := _LAYER.match(tensor)) else None


def summary(faults: Sequence[str], shown: int = 3) -> str:
    """Join the first few faults into one line, and count the others."""
    return "; ".join(faults[:shown]) + (f"; and {len(faults) - shown:,} more" if len(faults) > shown else "")


def read_index(folder: Path) -> dict[str, str]:
    """Return the shard of each tensor. A folder without an index must hold all its shards, whose headers are read."""
    path = folder / INDEX
    if path.exists():
        index = parse_json(read_bytes(path, MAX_INDEX_BYTES), path).get("weight_map")
        if not index or not isinstance(index, dict) or not all(isinstance(shard, str) for shard in index.values()):
            raise UserError(f"{path} has no weight_map from tensors to files")
        for shard in set(index.values()):
            if not is_plain_name(shard) or not shard.endswith(".safetensors"):
                raise UserError(f"{path} names {shard[:120]!r}, which is not a .safetensors file in that folder")
        return index
    shards = sorted(each.name for each in folder.glob("*.safetensors") if is_plain_name(each.name))
    counts = [int(match[1]) for shard in shards if (match := re.search(r"-of-(\d+)\.safetensors$", shard))]
    if len(counts) < max(counts, default=0):
        raise UserError(f"{path} is missing, and the folder has only {len(counts)} of {max(counts)} shards")
    return {tensor: shard for shard in shards for tensor in read_entries(folder / shard)}


def is_companion(name: str, size: int) -> bool:
    return is_plain_name(name) and not name.endswith(_WEIGHT_FILES) and size <= MAX_COMPANION_BYTES


def companions(folder: Path) -> list[str]:
    """List the small files beside the weights: the config, index, tokenizer, template, licence and so on."""
    with file_errors("read"):
        return sorted(
            path.name for path in folder.iterdir() if path.is_file() and is_companion(path.name, path.stat().st_size)
        )


class Shards:
    """Says which tensors and shards each stage of a layout needs. Every stage gets a tensor whose place is unknown."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self.index, self._layout = read_index(folder), layout
        config = parse_json(read_bytes(folder / CONFIG, MAX_CONFIG_BYTES), folder / CONFIG)
        family = planned_family(config, layout, folder / CONFIG)
        self.standard_name: Callable[[str], str] = family.standard_name if family else str
        tied = family.tie_word_embeddings if family else config.get("tie_word_embeddings")
        self._tied = tied or not any(self.standard_name(tensor).startswith("lm_head.") for tensor in self.index)
        self._stage_of_layer = [stage for stage, count in enumerate(layout.split) for _ in range(count)]
        self._last = len(layout.stages) - 1

    def in_stage(self, tensor: str, stage: int) -> bool:
        """Return whether the target model needs the tensor on this stage."""
        tensor = self.standard_name(tensor)
        if (layer := layer_of(tensor)) is not None:
            return layer < len(self._stage_of_layer) and self._stage_of_layer[layer] == stage
        if tensor.startswith("model.embed_tokens."):
            return stage == 0 or (bool(self._tied or self._layout.drafter) and stage == self._last)
        return stage == self._last or not tensor.startswith(("lm_head.", "model.norm."))

    def in_drafter(self, tensor: str) -> bool:
        """Return whether the tensor is in the MTP layer or outside all layers: the drafter has its own embedding."""
        layer = layer_of(self.standard_name(tensor))
        return layer is None or layer >= len(self._stage_of_layer)

    def of_stages(self, stages: Collection[int]) -> list[str]:
        """Return the names of the shards that these stages need."""
        drafts = self._layout.mtp > 0 and not self._layout.drafter and self._last in stages
        needed: set[str] = set()
        for tensor, shard in self.index.items():
            if shard not in needed and (
                (drafts and self.in_drafter(tensor)) or any(self.in_stage(tensor, stage) for stage in stages)
            ):
                needed.add(shard)
        return sorted(needed)


def stages_by_host(*assignments: Assignment) -> dict[str, set[int]]:
    stages: dict[str, set[int]] = {}
    for assignment in assignments:
        for stage, placement in enumerate(assignment.placements):
            stages.setdefault(placement.host, set()).add(stage)
    return stages


def _damaged(folder: Path, shards: Iterable[str]) -> Iterable[str]:
    for shard in shards:
        try:
            read_entries(folder / shard)
        except UserError as error:
            yield str(error)


def _drafter_faults(folder: Path, loads_it: bool) -> list[str]:
    """Return why a host cannot use a separate drafter. The engine may run on any host, and reads its config."""
    shards = sorted(each.name for each in folder.glob("*.safetensors"))
    if not (folder / CONFIG).is_file() or (loads_it and not shards):
        return [f"{folder} lacks the drafter's {'weights or its ' * loads_it}{CONFIG}; download it there"]
    return list(_damaged(folder, shards)) if loads_it else []


def shard_faults(model_path: str, layout: Layout, stages: Collection[int]) -> list[str]:
    """Return why this host's folder cannot load these stages. A Hugging Face id has no faults, as vLLM fetches it."""
    if layout.drafter and (faults := _drafter_faults(Path(layout.drafter.path), len(layout.stages) - 1 in stages)):
        return faults
    if not model_path.startswith(("/", "~")):
        return []
    folder = Path(model_path).expanduser()
    try:
        shards = Shards(folder, layout)
    except UserError as error:
        return [str(error)]
    if not shards.index and not any(folder.glob("*.bin")):
        return [f"{folder} holds no weights"]
    return list(_damaged(folder, shards.of_stages(stages)))
