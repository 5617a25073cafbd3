"""Reads and writes the file of the fastest kernel variants for one model of card. Later releases must read it too."""

from pathlib import Path

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from rigserve.common.errors import UserError
from rigserve.common.files import locked, read_bytes, save_durably, state_folder
from rigserve.placement.hardware.cards import to_label

_MAX_BYTES = 1 << 20

_Variant = tuple[PositiveInt, PositiveInt]


class Tuning(BaseModel):
    """The file's contents. A shape that is not listed, or whose variant this release lacks, runs untuned."""

    version: int = Field(1, ge=1, le=1)
    attention: dict[str, tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]] = {}
    projections: dict[str, _Variant | tuple[PositiveInt, PositiveInt, PositiveInt]] = {}
    """A shape is listed only if our kernel beat Marlin on it."""
    experts: dict[str, tuple[_Variant, _Variant]] = {}
    """Here too, a shape is listed only if our kernels beat Marlin."""
    choices: dict[str, str] = {}
    """This names the winner where a kernel with no variants beat the default, as int8 index keys may beat e4m3 ones."""
    workloads: dict[str, str] = {}
    """This maps the `KernelShapes.key` of each tuned workload to the release that tuned it."""


def path_for(card: str) -> Path:
    return state_folder() / "tuning" / f"{to_label(card)}.json"


def load(card: str) -> Tuning:
    path = path_for(card)
    try:
        return Tuning.model_validate_json(read_bytes(path, _MAX_BYTES)) if path.exists() else Tuning()
    except ValidationError:
        raise UserError(f"{path} is damaged or from a later release; delete it, and tune again") from None


def update(card: str, changes: dict[str, dict[str, object]]) -> Path:
    """Merge `changes` into the sections of the card's file. A value of None removes its entry."""
    path = path_for(card)
    with locked(path):
        stored = load(card).model_dump()
        for section, entries in changes.items():
            stored[section] = {key: value for key, value in (stored[section] | entries).items() if value is not None}
        save_durably(path, Tuning.model_validate(stored).model_dump_json(indent=2))
    return path
