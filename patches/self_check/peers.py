"""This check copies data between each pair of cards and compares the bytes.

A driver that forces peer access on reports it for all cards, even where copies arrive corrupt.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

import torch

from rigserve.placement.launch.advice import BROKEN_LINK_ADVICE

_SIZES = (12 << 10, 64 << 20)
"""These are the bytes in a decode step's collective and in a prefill chunk's."""


def wrong_bytes(
    source: str, target: str, copy: Callable[[torch.Tensor, torch.Tensor], object] = torch.Tensor.copy_
) -> int:
    """Copy random bytes from device `source` to device `target`, and return how many arrive wrong."""
    wrong = 0
    for size in _SIZES:
        sent = torch.randint(256, (size,), dtype=torch.uint8)
        received = (~sent).to(target)  # A copy that does nothing is then wrong in every byte.
        copy(received, sent.to(source))
        wrong += int((received.cpu() != sent).sum())
    return wrong


def check(gpus: Sequence[int] = ()) -> Iterator[tuple[str, str]]:
    """Yield one finding for all pairs of cards. `gpus` has the host's index of each visible card."""
    gpus = gpus or range(torch.cuda.device_count())
    pairs = list(permutations(range(torch.cuda.device_count()), 2))
    # Without peer access, torch would copy through host memory, and that proves nothing.
    direct = [pair for pair in pairs if torch.cuda.can_device_access_peer(*pair)]
    corrupt = [f"{gpus[a]} to {gpus[b]}" for a, b in direct if wrong_bytes(f"cuda:{a}", f"cuda:{b}")]
    if corrupt:
        yield "fail", f"copies from GPU {', '.join(corrupt)} arrive corrupt. {BROKEN_LINK_ADVICE}"
    elif pairs and not direct:
        yield "fail", "the driver gives no pair peer access. Install the P2P driver, or set `p2p: false`"
    elif direct:
        yield "ok", f"{len(direct)} of {len(pairs)} directions have peer access, and copy exactly"
    else:
        yield "skipped", "there is no pair of cards"
