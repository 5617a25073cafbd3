"""Test validation against servers that differ from vLLM, or that break during a run."""

import asyncio

import httpx
import pytest

from rigserve.validate import run
from rigserve.validate.client import endpoint
from rigserve.validate.client.endpoint import RequestError
from rigserve.validate.client.replies import Completion
from rigserve.validate.client.streams import Trace
from rigserve.validate.sections import decode
from tests.validate.paced import Paced

CELL = ("--concurrency", 1, "--seconds", 0.5)
FAST = {"tok_s": 1e4, "prefill_tok_s": 1e6}
CARD = 'rigserve_gpu_temperature_celsius{host="gpu-box",gpu="0"} 60\n'


def trace_of(*chunks):
    trace = Trace()
    for count, finish in chunks:
        usage = None if count is None else {"completion_tokens": count}
        trace.add_chunk(Completion.of({"choices": [{"text": "w", "finish_reason": finish}], "usage": usage}))
    trace.finish()
    return trace


def events_of(*parts):
    """Return each event of a reply that arrives in `parts`, with the number of parts that had been sent by then."""
    sent = []

    async def body():
        for part in parts:
            sent.append(part)
            yield part

    async def read():
        server = endpoint.Endpoint("localhost", None, 5)
        server._http = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=body())))
        return [(event, len(sent)) async for event in server.events(endpoint.CHAT, {})]

    return asyncio.run(read())


@pytest.mark.parametrize("end", [b"\n\n", b"\r\n\r\n", b"\n", b"\r"])
def test_an_event_arrives_as_soon_as_its_line_ends(end):
    parts = (b"id: 1" + end + b'data:{"t": "\xe2\x80', b'\xa8"}' + end, b": ping" + end, b'data: {"t": "b"}' + end)
    assert events_of(*parts) == [({"t": "\N{LINE SEPARATOR}"}, 2), ({"t": "b"}, 4)]


def test_a_line_that_never_ends_stops_at_the_size_limit(monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_REPLY_BYTES", 100)
    with pytest.raises(RequestError, match="larger than the limit"):
        events_of(b"data: ", *[b"x" * 60] * 2)


@pytest.mark.parametrize("early", [None, 0])
def test_usage_that_is_missing_or_zero_until_the_last_text_is_shared_out(early):
    assert trace_of((early, None), (early, None), (9, "length")).counts == [3, 6, 9]


@pytest.mark.parametrize(("last", "message"), [((None, "length"), "no usage"), ((2, "abort"), "abort")])
def test_a_stream_that_loses_its_usage_or_is_aborted_is_an_error(last, message):
    with pytest.raises(RequestError, match=message):
        trace_of((None, None), last)


@pytest.mark.parametrize(
    ("quirk", "start", "why"), [("plain JSON", 0, "plain JSON"), ("429", 3, "429"), ("buffered", 3, "token by token")]
)
def test_decode_that_cannot_be_timed_is_not_measured(validate, monkeypatch, quirk, start, why):
    monkeypatch.setattr(decode, "_PATIENCE_S", 0)
    with Paced(quirk=quirk, quirk_from=start, context=160, **FAST) as server:
        done = validate(server, "decode", *CELL)
    assert (done.status, done.decode["status"], why in done.out) == (0, "not measured", True)


def test_a_stalled_stream_fails_its_cell_without_waiting_for_the_timeout(validate, monkeypatch):
    monkeypatch.setattr(decode, "STALL_S", 0.05)
    with Paced(quirk="stall", quirk_from=3, **FAST) as server:
        done = validate(server, "decode", *CELL, "--timeout", 5)
    assert (done.status, "stalled" in done.decode["notes"][0]) == (1, True)


def test_a_server_that_breaks_keeps_its_scores_and_its_hosts_name_is_not_stored(validate):
    with Paced(quirk="500", quirk_from=53, pages={"/metrics": CARD}) as server:
        done = validate(server, "correctness,thermals", "--contexts", 1024)
    assert (done.correctness["status"], len(done.correctness["scores"])) == ("failed", 3)
    assert "[address] is busy" in done.correctness["notes"][0]


def test_cards_that_vanish_fail_and_an_interruption_does_not_erase_that(validate, monkeypatch):
    async def vanish(job):
        server.pages["/metrics"] = ""
        raise RequestError("gone")

    async def interrupted(job):
        raise asyncio.CancelledError

    with Paced() as server:
        for measure, status in ((vanish, 1), (interrupted, 130)):
            server.pages["/metrics"] = CARD
            monkeypatch.setitem(run._MEASURES, "chat", measure)
            done = validate(server, "chat,thermals")
            assert (done.status, done.thermals["status"]) == (status, "failed")
