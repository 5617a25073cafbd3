"""Tests how a stream that starts again is joined to what the client has."""

import json
import random

import pytest

from rigserve.serve_apps.router.splice import Splice, StreamDiffers

TEXTS = ["Hi", '"id":"item-0-0"', "\n\n", "\\", "é", '","id":"answer-1']


def stream(attempt, texts):
    """Return events with the ids and the time of one attempt. A new item begins at every third."""
    values = (
        {"id": f"answer-{attempt}", "created": 100 + attempt, "item_id": f"item-{attempt}-{at // 3}", "text": text}
        for at, text in enumerate(texts)
    )
    return [f"event: x\ndata: {json.dumps(value, separators=(',', ':'))}\n\n".encode() for value in values]


def in_chunks(rng, events):
    while events:
        size = rng.randint(1, 5)
        yield b"".join(events[:size])
        events = events[size:]


@pytest.mark.parametrize("seed", range(40))
def test_the_client_gets_each_event_once_and_every_id_keeps_its_first_value(seed):
    rng, splice, got, expected, items = random.Random(seed), Splice(), b"", [], {}
    texts = rng.choices(TEXTS, k=(events := rng.choice((20, 400))))  # The longer stream spans several batches.
    for attempt, end in enumerate([*(rng.randint(1, events) for _ in range(rng.randint(1, 4))), events]):
        splice.begin_again()
        got += b"".join(map(splice.for_client, in_chunks(rng, stream(attempt, texts)[:end])))
        for at in range(len(expected), end):
            item = items.setdefault(at // 3, f"item-{attempt}-{at // 3}")
            expected.append({"id": "answer-0", "created": 100, "item_id": item, "text": texts[at]})
    splice.finish()
    assert [json.loads(line[6:]) for line in got.splitlines() if line.startswith(b"data: ")] == expected


@pytest.mark.parametrize("again", [["a", "B", "c"], ["ab", "c"], ["a"]], ids=["other text", "other events", "shorter"])
def test_a_stream_that_does_not_repeat_itself_is_noticed(again):
    splice = Splice()
    splice.for_client(b"".join(stream(0, ["a", "b"])))
    splice.begin_again()

    def repeat():
        assert splice.for_client(b"".join(stream(1, again))) == b""
        splice.finish()

    with pytest.raises(StreamDiffers):
        repeat()
