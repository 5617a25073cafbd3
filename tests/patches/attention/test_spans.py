"""Test how a batch is cut into launches of the indexer."""

from hypothesis import given
from hypothesis import strategies as st

from rigserve.patches.attention.spans import cut_spans
from rigserve.patches.kernels.formats import Span
from rigserve.patches.kernels.indexer import MAX_GROUP, logits_width

requests = st.lists(st.tuples(st.integers(0, 5) | st.integers(0, 300), st.integers(1, 5000)), max_size=8)


@given(requests, st.integers(0, 1 << 20))
def test_spans_cover_each_token_once_and_no_group_mixes_requests(batch, budget):
    owners = [request for request, (tokens, _) in enumerate(batch) for _ in range(tokens)]
    spans = cut_spans([tokens for tokens, _ in batch], [keys for _, keys in batch], budget)
    assert [token for span in spans for token in range(span.start, span.stop)] == list(range(len(owners)))
    for start, stop, group, keys in spans:
        assert group <= MAX_GROUP
        assert keys >= max(batch[owner][1] for owner in owners[start:stop])
        assert stop - start <= group or (stop - start) * logits_width(keys) * 4 <= budget
        assert all(len(set(owners[first : min(first + group, stop)])) == 1 for first in range(start, stop, group))


def test_a_decode_step_is_one_launch():
    assert cut_spans([3] * 8 + [0], [524288] * 9, 128 << 20) == [Span(0, 24, 3, 524288)]
