"""Test the speed sections against a server whose true rates are known."""

import signal
import subprocess

import pytest

from rigserve.validate.sections import decode
from tests.servers import RIGSERVE, wait_for
from tests.validate.paced import Paced

pytestmark = pytest.mark.alone

SHORT = ("--seconds", 1, "--max-tokens", 33, "--contexts", "1024,8192", "--repeats", 1)


@pytest.mark.parametrize("kind", [{}, {"strict": True, "chunks": (4,)}], ids=["running usage", "final usage"])
def test_decode_counts_tokens_and_not_chunks(validate, kind):
    with Paced(**kind) as server:
        done = validate(server, "decode", "--concurrency", 4, *SHORT)
    (cell,) = done.decode["cells"]
    assert (done.status, cell["concurrency"], cell["flags"]) == (0, 4, [])
    assert cell["aggregate_tok_s"] == pytest.approx(800, rel=0.05)


def test_prefill_and_chat_rates_and_a_context_that_does_not_fit(validate):
    with Paced(prefill_tok_s=1500) as server:
        done = validate(server, "prefill,chat", *SHORT)
    (cell,) = done.prefill["cells"]
    assert (cell["prompt_tokens"], cell["client_tok_s"]) == pytest.approx((1024, 1500), rel=0.05)
    assert (cell["server_prompt_tokens"], cell["flags"]) == (cell["prompt_tokens"], [])
    assert "8,192 tokens were not measured" in (done.folder / "report.md").read_text()
    assert [each["tok_s"] for each in done.chat["workloads"]] == pytest.approx([200] * 4, rel=0.05)


def test_a_cell_beyond_the_servers_capacity_is_flagged(validate, monkeypatch):
    monkeypatch.setattr(decode, "_PATIENCE_S", 0.5)
    with Paced(slots=2) as server:
        (cell,) = validate(server, "decode", "--concurrency", 3, *SHORT).decode["cells"]
    assert cell["flags"] == ["underfilled", "capacity-limited"]
    assert cell["aggregate_tok_s"] == pytest.approx(400, rel=0.05)


def test_broken_streams_fail_the_run_and_a_wrong_counter_is_flagged(validate):
    with Paced(cut_from=3, pages={"/metrics": "vllm:prompt_tokens_total 7"}) as server:
        done = validate(server, "decode,prefill", "--concurrency", 1, *SHORT)
    assert (done.status, done.decode["status"], done.decode["cells"][0]["flags"][0]) == (1, "failed", "errors")
    assert done.prefill["cells"][0]["flags"] == ["counter-disagrees"]


def test_what_a_server_cannot_support_is_not_measured(validate):
    with Paced(usage=False, strict=True, tok_s=1e4) as server:
        done = validate(server, "provenance,decode,prefill,chat,quality,thermals")
    sections = (done.provenance, done.decode, done.prefill, done.chat, done.quality, done.thermals)
    assert (done.status, {each["status"] for each in sections}) == (0, {"not measured"})
    assert "passed" not in (done.folder / "report.md").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_keeps_finished_sections(tmp_path, number):
    with Paced(pages={"/version": {"version": "1.2"}}) as server:
        command = [*RIGSERVE, "validate", server.url, "--out", tmp_path]
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        wait_for(lambda: server.requests > 2, 30, "the first cell")
        process.send_signal(number)
        errors = process.communicate(timeout=10)[1]
    assert (
        process.returncode,
        "Traceback" in errors,
        "--only decode,prefill,chat,correctness,quality,thermals" in errors,
    ) == (130, False, True)
    assert {file.name for file in tmp_path.iterdir()} == {"provenance.json", "thermals.json", "report.md"}
