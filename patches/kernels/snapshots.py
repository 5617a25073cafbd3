"""This kernel copies a request's recurrent states out of the KV cache, and back again."""

import torch
import triton
import triton.language as tl

from rigserve.patches.kernels.formats import StateParts

_WORDS = tl.constexpr(4096)


@triton.jit
def _copy_states(
    cache: tl.tensor,
    saved: tl.tensor,
    parts: tl.tensor,
    blocks: tl.tensor,
    kept: tl.tensor | None,
    slots: tl.constexpr,
) -> None:
    """Copy each part to `saved`, or if there is `kept`, back to `cache`.

    Grid: (parts, ceil(the largest part / 4096)).

        cache   int32 [words], all of the KV cache
        saved   int32 [words]
        parts   int64 [parts, 6], the table of `formats.StateParts`
        blocks  int32 [blocks]
        kept    int32 [1]
    """
    part, word = parts + tl.program_id(0) * 6, tl.program_id(1) * _WORDS + tl.arange(0, _WORDS)
    block, slot = tl.load(blocks + tl.load(part)).to(tl.int64), tl.load(part + 1)
    source = tl.multiple_of(tl.load(part + 2) + block * tl.load(part + 3), 4) + word
    inside, place = word < tl.multiple_of(tl.load(part + 4), 4), tl.multiple_of(tl.load(part + 5), 4) + word
    if kept is None:
        tl.store(saved + place, tl.load(cache + source, inside), inside)
    else:
        count = tl.load(kept)
        if count <= slots and (slot == 0 or slot == count - 1):
            tl.store(cache + source, tl.load(saved + place, inside), inside)


def copy_states(parts: StateParts, blocks: torch.Tensor, saved: torch.Tensor, kept: torch.Tensor | None) -> None:
    """Launch `_copy_states`. `reference_flash` holds the contract."""
    grid = len(parts.table), triton.cdiv(parts.largest, _WORDS.value)
    _copy_states[grid](parts.cache, saved, parts.table, blocks, kept, parts.slots)
