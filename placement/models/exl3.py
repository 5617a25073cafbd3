"""Describes checkpoints whose routed experts are EXL3, already cut into one slice for each tensor-parallel rank."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from rigserve.common.errors import UserError
from rigserve.common.invalid import InvalidValue

KEY = "hybrid_tr3_tail"
"""This block of `config.json` marks such a checkpoint."""
MULTIPLIER = 0xCBAC1FED
"""The multiplier of the `mcg` codebook, which is the only codebook that we decode."""
BITS = (3, 4)
TILE = 16
BLOCK = 128
"""The size of a Hadamard rotation, which must divide both sides of a slice."""
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")

_TENSOR = re.compile(
    r"model\.layers\.(\d{1,9})\.mlp\.experts\.(?:(\d{1,9})|shared_h)\.(gate_proj|up_proj|down_proj)"
    r"(?:\.rank(\d{1,9}))?\.(trellis|suh|svh|mcg|mul1)"
)


class Exl3(BaseModel, frozen=True):
    format: Literal["exl3-trellis"]
    tp: int = Field(ge=1, le=64)
    codebook: Literal["mcg"] = "mcg"
    mcg_multiplier: Literal[0xCBAC1FED] = 0xCBAC1FED
    rotation_layout: Literal["per_expert_v1", "shared_h_v1"] = "per_expert_v1"

    @property
    def shared(self) -> bool:
        """Whether a layer's experts share their vectors on the hidden side."""
        return self.rotation_layout == "shared_h_v1"

    def nbytes(self, width: int, hidden: int) -> int:
        """Return the size of one projection's slices at the fewest bits. Only the files tell which have more."""
        return width * hidden * min(BITS) // 8 + 2 * width + self.tp * (4 + 2 * hidden * (not self.shared))

    def tp_problem(self, tp: int) -> str | None:
        return None if tp == self.tp else f"the checkpoint's EXL3 experts are cut for TP{self.tp}, not TP{tp}"


def exl3_of(config: Mapping[str, Any], where: object) -> Exl3 | None:
    """Return the config's EXL3 block, or None if it has none. Raise UserError for a kind that we cannot read."""
    if config.get(KEY) is None:
        if isinstance(block := config.get("quantization_config"), dict) and block.get("quant_method") == "exl3":
            raise UserError(f"{where}: rigserve reads EXL3 only as routed experts cut by rank, with a {KEY} block")
        return None
    try:
        return Exl3.model_validate(config[KEY])
    except ValidationError as invalid:
        raise UserError(f"{where}: rigserve cannot read this {KEY}: {InvalidValue(invalid)}") from None


class Exl3Tensor(NamedTuple):
    """The parts of an EXL3 tensor's name."""

    layer: int
    expert: int | None
    """This is None for a vector that the layer's experts share."""
    projection: str
    rank: int | None
    """This is None for a tensor that is not cut by rank."""
    kind: str


def part_of(tensor: str) -> Exl3Tensor | None:
    """Parse the name of an EXL3 tensor. Return None for any other tensor."""
    if not (match := _TENSOR.fullmatch(tensor)):
        return None
    expert, rank = (None if number is None else int(number) for number in match.group(2, 4))
    return Exl3Tensor(int(match[1]), expert, match[3], rank, match[5])
