"""This module sends known values through the all-reduce and the hops that serving will use, and checks what arrives.

NCCL and vLLM's custom all-reduce write to a peer's memory from a kernel. That can hang or corrupt data where plain
copies work. Nothing here has a deadline of its own, because a hung kernel can only be ended from outside.
"""

import torch
from vllm.distributed import get_pp_group, get_tp_group

_DECODE_VALUES, _PREFILL_VALUES = 3 * 6144, 2048 * 6144
"""vLLM sends a decode step through its custom all-reduce, and a prefill chunk through NCCL."""


class CorruptLinkError(RuntimeError):
    pass


def _sizes(device: torch.device) -> tuple[int, ...]:
    return (_DECODE_VALUES, _PREFILL_VALUES) if device.type == "cuda" else (_DECODE_VALUES,)


def _values(rank: int, count: int, device: torch.device) -> torch.Tensor:
    """Return scrambled whole numbers from 1 to 4, whose sum over 64 ranks is still exact in BF16."""
    return ((torch.arange(count, device=device) + rank) * 2654435761 >> 13 & 3).bfloat16() + 1


def _require_equal(what: str, got: torch.Tensor, want: torch.Tensor) -> None:
    if wrong := int((got != want).sum()):
        raise CorruptLinkError(f"{what} gave {wrong:,} wrong values of {len(want):,}")


def check_all_reduce(device: torch.device) -> None:
    """Raise `CorruptLinkError` if the stage's all-reduce is wrong. Every rank of the stage must call this."""
    group = get_tp_group()
    for count in _sizes(device) if group.world_size > 1 else ():
        total = sum(_values(rank, count, device) for rank in group.ranks)
        _require_equal("the all-reduce", group.all_reduce(_values(group.rank, count, device)), total)


def check_hops(device: torch.device) -> None:
    """Raise `CorruptLinkError` if the previous stage's data arrives wrong. Every rank must call this."""
    group = get_pp_group()

    def send(count: int) -> None:
        if not group.is_last_rank:
            torch.distributed.isend(_values(group.rank, count, device), group.next_rank, group.device_group).wait()

    def receive(count: int) -> None:
        if not group.is_first_rank:
            arrived = torch.zeros(count, dtype=torch.bfloat16, device=device)
            torch.distributed.irecv(arrived, group.prev_rank, group.device_group).wait()
            _require_equal("the hop from the stage before", arrived, _values(group.prev_rank, count, device))

    for count in _sizes(device):
        # Neighbours take opposite turns, so that all hops are tried at once.
        for turn in (receive, send) if group.rank_in_group % 2 else (send, receive):
            turn(count)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # A send has only been queued so far.


def no_fused_all_reduce(tp_size: int, hidden_size: int, dtype: torch.dtype) -> None:
    """Replace vLLM's `_max_token_num`, and say that FlashInfer's fused all-reduce takes no tokens on this card.

    That kernel compiles with nvcc for minutes, and writes into the other cards' memory on a path that no check tries.
    """
