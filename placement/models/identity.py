"""Tells checkpoints apart by their configs, their indexes and a few bytes of each shard, without reading them whole."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from rigserve.common.errors import UserError, file_errors
from rigserve.common.files import parse_json, read_bytes
from rigserve.placement.models.config import MAX_CONFIG_BYTES, config_from_folder
from rigserve.placement.models.exl3 import exl3_of
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.models.recognise import family_of
from rigserve.placement.models.shards import CONFIG, MANIFEST, read_index
from rigserve.placement.plan import Frozen

_SAMPLES, _SAMPLE_BYTES, _DIGITS = 8, 4096, 4
_ABSENT = "-" * _DIGITS


class Identity(Frozen):
    """Holds what is known of one checkpoint. Serve configs store this, so its hashes must never change."""

    sizes: dict[str, int] = Field(default_factory=dict)
    index: str | None = None
    """This is a hash of the map from tensors to shards."""
    shards: str | None = None
    """This has four digits of a hash for each shard in order of name, and dashes for one that is not there."""
    source: str | None = None
    """The manifest names this source: a repository at a commit, or the fingerprint of a conversion's source."""
    name: str | None = None
    """The plan was made for this preset or Hugging Face id, without the checkpoint's files."""

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> Self:
        try:
            family, exl3 = family_of(config), exl3_of(config, CONFIG)
        except UserError:  # A stored config may serve a model that the planner does not know.
            return cls()
        sizes = {"layers": family.num_hidden_layers, "hidden size": family.hidden_size, "experts": family.experts}
        return cls(sizes=sizes | {"vocabulary": family.vocab_size, "EXL3 parts": exl3.tp if exl3 else 0})

    @classmethod
    def of_folder(cls, folder: Path) -> Self:
        known: dict[str, Any] = {}
        with suppress(UserError):  # Other checks name a damaged file.
            known["source"] = str(parse_json(read_bytes(folder / MANIFEST, MAX_CONFIG_BYTES), MANIFEST).get("source"))
        with suppress(UserError):
            if index := read_index(folder):
                known["index"] = hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()[:16]
                known["shards"] = "".join(_sample(folder / shard) for shard in sorted(set(index.values())))
        return cls.of_config(config_from_folder(folder)).model_copy(update=known)

    def difference(self, other: "Identity") -> str | None:
        """Say how this checkpoint differs from `other`, or return None if nothing that both know differs."""
        for name, size in self.sizes.items():
            if other.sizes.get(name, size) != size:
                return f"its config gives {name} as {size:,}, and not {other.sizes[name]:,}"
        if other.name and self.source and "@" in self.source and not _may_be(self.source, other.name):
            return f"it was fetched from {self.source[:200]}, which is not {other.name}"
        # A fetch and a conversion of one revision give the same shards, but name their source in different ways.
        if (
            self.source
            and other.source
            and self.source != other.source
            and ("@" in self.source) == ("@" in other.source)
        ):
            return f"it was made from {self.source[:200]}, and not from {other.source[:200]}"
        if self.index and other.index and self.index != other.index:
            return "its index lists other tensors or shards"
        pairs = zip(_split(self.shards), _split(other.shards), strict=False)
        if count := sum(ours != theirs and _ABSENT not in (ours, theirs) for ours, theirs in pairs):
            return f"the weights differ in {count} shard(s)"
        return None


def _may_be(source: str, name: str) -> bool:
    """A preset stands for any build of its model, so only a repository that is named after another is ruled out."""
    repository, name = source.partition("@")[0].lower(), name.lower()
    if name not in PRESETS:
        return repository == name
    return max((preset for preset in PRESETS if preset in repository), key=len, default=name) == name


def _split(shards: str | None) -> list[str]:
    return [shards[at : at + _DIGITS] for at in range(0, len(shards), _DIGITS)] if shards else []


def _sample(shard: Path) -> str:
    if not shard.is_file():
        return _ABSENT
    with file_errors("read", shard), shard.open("rb") as file:
        last = max(shard.stat().st_size - _SAMPLE_BYTES, 0)
        samples = (os.pread(file.fileno(), _SAMPLE_BYTES, last * n // (_SAMPLES - 1)) for n in range(_SAMPLES))
        return hashlib.sha256(b"".join(samples)).hexdigest()[:_DIGITS]


def identity_at(model_path: str) -> Identity:
    """Identify the checkpoint that a host loads. Nothing is known of a Hugging Face id, which vLLM fetches later."""
    return Identity.of_folder(Path(model_path).expanduser()) if model_path.startswith(("/", "~")) else Identity()
