"""Cut a batch into spans of tokens, each of which is one launch of the indexer."""

from collections.abc import Sequence
from itertools import groupby

from rigserve.patches.kernels.formats import Span
from rigserve.patches.kernels.indexer import MAX_GROUP, logits_width


def cut_spans(query_lens: Sequence[int], key_bounds: Sequence[int], logits_bytes: int) -> list[Span]:
    """Cover a batch's tokens with spans whose fp32 logits fit in `logits_bytes`.

    Neighbouring short requests of one length share a span, so a decode step is a single launch. A span always has
    at least one group, whatever the budget.
    """
    spans, start = [], 0
    requests = enumerate(zip(query_lens, key_bounds, strict=True))
    for _, run in groupby(requests, lambda item: item[1][0] if item[1][0] <= MAX_GROUP else -1 - item[0]):
        lens, bounds = zip(*(request for _, request in run), strict=True)
        if lens[0] == 0:
            continue
        group, keys, stop = min(lens[0], MAX_GROUP), max(*bounds, 1), start + sum(lens)
        step = max(logits_bytes // (4 * logits_width(keys) * group), 1) * group
        spans += [Span(first, min(first + step, stop), group, keys) for first in range(start, stop, step)]
        start = stop
    return spans
