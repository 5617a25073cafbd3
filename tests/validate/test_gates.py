"""Test the gates of the correctness, quality and thermals sections."""

import json
import math
import random

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rigserve.common.errors import UserError
from rigserve.validate.client.replies import Message
from rigserve.validate.sections import tasks
from rigserve.validate.sections.quality import kl_divergence
from rigserve.validate.sections.reference import Position
from tests import fake_nvml
from tests.validate.paced import Paced

GSM = [{"question": "How many é?", "answer": "1 + 2 = 3\n#### 1,200"}, {"question": "Which?", "answer": "Red"}]


def right_answers():
    answers = {task.prompt: {"content": f"<think>7</think>**Answer:** {task.wanted}."} for task in tasks.computed()}
    answers |= {task.prompt: {"content": json.dumps(task.wanted)} for task in tasks.schemas()}
    for task in tasks.tool_calls():
        (call,) = task.wanted
        answers[task.prompt] = {"tool_calls": [{"function": call | {"arguments": json.dumps(call["arguments"])}}]}
    return answers


def scores(done):
    return {each["name"]: (each["right"], each["asked"], each["capped"]) for each in done.correctness["scores"]}


def test_answers_are_scored_and_a_known_good_run_sets_the_floor(validate, tmp_path):
    answers, file = right_answers(), tmp_path / "own.jsonl"
    file.write_text("\n".join(map(json.dumps, GSM)))
    answers[tasks.read_tasks(file)[0].prompt] = {"content": "3 boxes, so $1200.00"}
    options = ("--contexts", 8192, "--tasks", file)
    with Paced(answers=answers) as server:
        done = validate(server, "correctness", *options, out="perfect")
        assert (done.status, "Recall at 8,192: not measured" in done.correctness["notes"][0]) == (0, True)
        assert all("a part was not measured" in text for text in (done.out, (done.folder / "report.md").read_text()))
        assert list(scores(done).values()) == [(20, 20, 0), (16, 16, 0), (16, 16, 0), (1, 2, 0)]

        for task in list(tasks.computed())[:5]:
            answers[task.prompt]["finish_reason"] = "length"
        done = validate(server, "correctness", *options, out="good")
        assert (done.status, scores(done)["Computed answers"]) == (1, (15, 20, 5))
        assert validate(server, "correctness", *options, "--baseline", tmp_path / "good").status == 0
        assert validate(server, "correctness", *options, "--baseline", tmp_path / "perfect").status == 1


def test_refused_tools_are_not_measured_and_no_key_or_address_is_stored(validate):
    with Paced(strict=True, key="sk-secret", tok_s=1e4, prefill_tok_s=1e6) as server:
        assert "wants a valid key" in validate(server, "correctness").err
        done = validate(server, "correctness", "--contexts", 1024, "--api-key", "sk-secret")
    assert ("Tool calls" in scores(done), scores(done)["Recall at 1,024"]) == (False, (0, 3, 0))
    stored = "".join(file.read_text() for file in done.folder.iterdir())
    assert "Tool calls: not measured" in stored
    assert not [secret for secret in ("sk-secret", "10.1.2.3", "127.0.0.1") if secret in stored + done.out + done.err]
    assert (done.folder / "report.md").read_text().startswith(r"# Validation of paced \<b\>\|")


def test_small_numbers_in_a_task_file_keep_their_value(tmp_path):
    (file := tmp_path / "own").write_text(json.dumps([{"question": "?", "answer": each} for each in (".5", 1e-7)]))
    assert [task.wanted for task in tasks.read_tasks(file)] == ["0.5", "0.0000001"]


def test_a_baseline_whose_requests_failed_does_not_lift_the_gates(validate, tmp_path):
    with Paced(quirk="500") as server:
        validate(server, "correctness", "--contexts", 8192, out="broken")
        server.quirk = ""
        assert validate(server, "correctness", "--contexts", 8192, "--baseline", tmp_path / "broken").status == 1


def test_recall_holds_its_answer_once():
    assert [task.prompt.count(task.wanted) for task in tasks.recall(50)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("said", "wanted", "right"),
    [
        ("Answer: 12 bolts, of 40", "12", True),
        ("Answer: 5\nNo, wait.\nAnswer:\n$\\boxed{1{,}200}$", "1200", True),
        ("Answer: .5", "0.5", True),
        ("Answer: 120", "12", False),
        ("Answer: -12", "12", False),
        ("<think>Answer: 12</think>I cannot say.", "12", False),
        ("**Answer: Comet, maple.**", "comet maple", True),
    ],
)
def test_the_final_answer_is_found(said, wanted, right):
    assert (tasks.final_answer(Message(content=said), wanted) == wanted) == right


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("array", [True, False])
def test_a_task_file_reads_the_same_however_it_is_saved(tmp_path, encoding, array):
    lines = "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in GSM)
    (file := tmp_path / "own").write_text(json.dumps(GSM, indent=2) if array else lines, encoding)
    assert [(task.prompt[:6], task.wanted) for task in tasks.read_tasks(file)] == [
        ("How ma", "1200"),
        ("Which?", "red"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"question": "a", "answer": 1}\n{"question": "cut', "line 2"),
        ('{"question": "a"}', 'line 1: a task needs .* "answer"'),
        ("[" * 100_000, "too deep"),
        ("\n", "no task"),
    ],
    ids=range(4),
)
def test_a_bad_task_file_is_refused_by_its_line(tmp_path, text, message):
    (file := tmp_path / "own").write_text(text)
    with pytest.raises(UserError, match=message):
        tasks.read_tasks(file)


def test_quality_against_a_reference_and_thresholds_from_a_good_run(cli, validate, tmp_path):
    reference, good = tmp_path / "reference.json", ("--baseline", tmp_path / "good")
    with Paced() as server:
        assert cli("validate", "record", server.url, "--out", reference, "--samples", 3).status == 0
        assert "exists already" in cli("validate", "record", server.url, "--out", reference).err
        same = validate(server, "quality", "--reference", reference)
        assert (same.status, same.quality["positions"]) == (0, 3 * 128)
        assert [each["mean"] for each in same.quality["figures"].values()][::2] == [1, 1]
        assert "KL is over the top 20 tokens only" in (same.folder / "report.md").read_text()
        assert "would be lost" in validate(server, "quality").err

        server.noise = 1.5
        other = validate(server, "quality", "--reference", reference, out="good")
        assert (other.status, other.quality["figures"]["top1_agreement"]["max"]) == (1, pytest.approx(0.75, abs=0.03))
        assert validate(server, "quality", "--reference", reference, *good).status == 0
        for server.noise in (3, math.nan):
            assert validate(server, "quality", "--reference", reference, *good).status == 1

        reference.write_text(reference.read_text().replace("w17", "w71", 1))
        assert "does not match its hash" in validate(server, "quality", "--reference", reference).err


@given(st.integers(0, 1000), st.integers(1, 12))
def test_top_k_kl_is_a_lower_bound_that_the_whole_vocabulary_reaches(seed, top_k):
    rng = random.Random(seed)
    p, q = ([rng.uniform(0.01, 1) ** 2 for _ in range(12)] for _ in range(2))
    p, q = [each / sum(p) for each in p], [each / sum(q) for each in q]

    def position(shares, count):
        ranked = sorted(enumerate(shares), key=lambda pair: -pair[1])[:count]
        return Position("", 0, {str(token): math.log(share) for token, share in ranked})

    true = sum(a * math.log(a / b) for a, b in zip(p, q, strict=True))
    assert 0 <= kl_divergence(position(p, top_k), position(q, top_k)) <= true + 1e-9
    assert kl_divergence(position(p, 12), position(q, 12)) == pytest.approx(true)


@pytest.mark.parametrize(("heat", "status"), [(0, 0), (pynvml.nvmlClocksEventReasonHwThermalSlowdown, 1)])
def test_heat_fails_a_run_and_a_power_cap_does_not(validate, monkeypatch, heat, status):
    capped = fake_nvml.FakeGpu(1, slowdowns=pynvml.nvmlClocksEventReasonSwPowerCap)
    fake_nvml.install(monkeypatch, [capped, fake_nvml.FakeGpu(2, celsius=91, slowdowns=heat)])
    with Paced() as server:
        done = validate(server, "thermals", "--local-cards", "--seconds", 0.5)
    assert (done.status, done.thermals["hottest_celsius"], done.thermals["peak_w"]) == (status, 91, 288)
    assert done.thermals["cards"][0]["slowdowns"] == ["power_cap"]
