"""Test that half a character, from a server or the command line, never ends a validation in a traceback."""

import asyncio
import json

import httpx
import pytest

from rigserve.validate.client.endpoint import CHAT, Endpoint
from rigserve.validate.sections import tasks
from tests.validate.paced import Paced

HALF = "a\ud83d"


@pytest.mark.parametrize(("listed", "asked"), [(HALF, ()), ("a\udcff", ("--model", "a\udcff"))], ids=["server", "argv"])
def test_a_model_id_is_measured_stored_and_compared(validate, cli, listed, asked):
    with Paced(pages={"/v1/models": {"data": [{"id": listed, "max_model_len": 4096}]}}, prefill_tok_s=1e6) as server:
        done = validate(server, "provenance,prefill", "--contexts", 256, "--repeats", 1, *asked, out="caf\udce9")
        assert validate(server, "provenance", *asked, out="caf\udce9").status == 0
    assert (done.prefill["model"], "The report is" in done.out) == ("a\ufffd", True)
    assert "a\ufffd" in (done.folder / "report.md").read_text()
    assert cli("validate", "compare", done.folder, done.folder).status == 0


def test_the_server_gets_its_own_id_back_and_all_its_text_is_mended():
    sent = []

    def answer(request):
        sent.append(request.content)
        return httpx.Response(200, text=json.dumps({"data": [{"id": HALF}], HALF: [HALF, "😀"]}))

    async def ask():
        server = Endpoint("localhost", None, 5)
        server._http = httpx.AsyncClient(transport=httpx.MockTransport(answer))
        await server.open(None)
        return await server.post(CHAT, {})

    assert asyncio.run(ask())["a\ufffd"] == ["a\ufffd", "😀"]
    assert json.loads(sent[-1]) == {"model": HALF}


def test_answers_and_tool_arguments_are_scored(validate):
    inner = json.dumps({"city": HALF})
    answers = {task.prompt: {"content": f"Answer: {HALF}"} for task in tasks.computed()}
    answers |= {task.prompt: {"content": inner} for task in tasks.schemas()}
    answers |= {
        t.prompt: {"tool_calls": [{"function": {"name": HALF, "arguments": inner}}]} for t in tasks.tool_calls()
    }
    with Paced(answers=answers) as server:
        done = validate(server, "correctness", "--contexts", 256)
    assert {each["right"] for each in done.correctness["scores"]} == {0}
    assert "\\ud83d" not in json.dumps(done.correctness)


@pytest.mark.parametrize("url", ["http://127.0.0.1:1/\udcff", "http://\udcff"])
def test_an_address_is_refused(cli, tmp_path, url):
    done = cli("validate", url, "--out", tmp_path)
    assert (done.status, "URL must be" in done.err) == (2, True)
