"""This module chooses how many tokens a chunk of context drafts has, and whether such chunks should beat MTP."""

from collections import deque
from collections.abc import Mapping
from statistics import mean, median

import numpy as np
from numpy.typing import NDArray

from rigserve.placement.plan import WIDE_CHUNKS

WIDEST = WIDE_CHUNKS[-1]
_TOKEN_SHARE = 0.17
"""Until a width is timed, each token is taken to add this share of a chunk's fixed time, as owners' timings suggest."""
_REMEMBERED, _LEAST_SAMPLES = 64, 3
MTP_MARGIN = 2.0
"""Context drafts must promise this many times plain MTP's mean speed.

MTP has PipeSpec too, is above its mean wherever text repeats, and loses a step whenever the source changes.
"""


def chunk_widths(drafts: int, most_tokens: int, has_states: bool = False) -> list[int]:
    """Return the widths that chunks may have. They are few, so that the warm-up can run each.

    A model with recurrent states can go back to any token of a chunk only if the chunk is an ordinary step's size.
    """
    return [drafts + 1, *(width for width in WIDE_CHUNKS if drafts + 1 < width <= most_tokens and not has_states)]


class ChunkTimes:
    """Keeps what a chunk of each width has lately cost the last stage.

    Old samples are forgotten, so a width that was once slow is tried again.
    """

    def __init__(self, widths: list[int]) -> None:
        self.assumed = {width: 1 + _TOKEN_SHARE * width for width in widths}
        self.measured = self.assumed
        self._samples: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED)

    def observe(self, width: int, seconds: float) -> None:
        self._samples.append((width, seconds))
        by_width = {width: [time for each, time in self._samples if each == width] for width in self.assumed}
        if timed := {width: median(times) for width, times in by_width.items() if len(times) >= _LEAST_SAMPLES}:
            scale = mean(time / self.assumed[width] for width, time in timed.items())
            self.measured = {width: scale * time for width, time in self.assumed.items()} | timed


def copy_rates(survival: NDArray[np.float64], times: Mapping[int, float], depth: float) -> dict[int, float]:
    """Return, for each width, the tokens that copying should yield in a unit of time, up to and with its first miss.

    The first chunk takes a whole trip through the stages. With `depth` chunks in flight, each one that is still valid
    ends a `depth`th of a trip after the one before. After the miss, the next chunk waits behind the invalid ones for as
    long as they are slower than it.
    """
    tokens, shortest, rates = 1 + float(survival.sum()), min(times.values()), {}
    for width, time in times.items():
        later_chunks = float(survival[width - 1 :: width].sum())
        rates[width] = tokens / (time + (later_chunks * time + max(depth - 2, 0) * (time - shortest)) / depth)
    return rates


def mtp_rate(acceptance: float, drafts: int, times: Mapping[int, float]) -> float:
    """Return the rate that context drafts must beat, in the unit of `copy_rates`."""
    return MTP_MARGIN * sum(acceptance**count for count in range(drafts + 1)) / times[drafts + 1]
