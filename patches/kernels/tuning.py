"""The variants that `rigserve bench kernels --tune` found fastest on a model of card. The file outlives releases."""

from pathlib import Path

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from placement.cards import to_label
from placement.errors import UserError
from placement.files import read_bytes, save_durably, state_folder

TUNED_TOKENS = (4, 8, 16, 32)
_MAX_BYTES = 1 << 20


class Tuning(BaseModel):
    """Work that is not listed, or whose variant this release lacks, runs as on a card that was never tuned."""

    version: int = Field(1, ge=1, le=1)
    attention: dict[str, tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]] = {}
    projections: dict[str, tuple[PositiveInt, PositiveInt]] = {}
    """Only where ours beat Marlin."""
    experts: dict[str, tuple[tuple[PositiveInt, PositiveInt], tuple[PositiveInt, PositiveInt]]] = {}
    """Likewise."""


def attention_key(kv_cache: str, tokens: int, heads: int, top_k: int) -> str:
    return f"{kv_cache}, {tokens} tokens, {heads} heads, top {top_k}"


def product_key(tokens: int, inputs: int, outputs: int) -> str:
    """Each of TUNED_TOKENS also stands for the counts below it."""
    return f"{max(TUNED_TOKENS[0], 1 << (tokens - 1).bit_length())} x {inputs} x {outputs}"


def path_for(card: str) -> Path:
    return state_folder() / "tuning" / f"{to_label(card)}.json"


def load(card: str) -> Tuning:
    path = path_for(card)
    try:
        return Tuning.model_validate_json(read_bytes(path, _MAX_BYTES)) if path.exists() else Tuning()
    except ValidationError:
        raise UserError(f"{path} is damaged or from a later release; delete it, and tune again") from None


def save(card: str, tuning: Tuning) -> Path:
    path = path_for(card)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_durably(path, tuning.model_dump_json(indent=2))
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
    return path


active = Tuning()
"""A rank sets this once, before it captures any graph."""
