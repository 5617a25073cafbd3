"""These tests read the traces of `bench pipeline --trace`, and check MTP's script for them."""

import json
import random

import pytest

from rigserve.bench.traces import Trace, copied, mtp_script, read_texts, tokenize
from rigserve.common.errors import UserError

PAIR = {"prompt": "Caf\u00e9\u2028menu", "answer": "Tea and cake\n"}
LINE = json.dumps(PAIR, ensure_ascii=False)


@pytest.mark.parametrize(
    ("text", "encoding"), [(f"{LINE}\n", "utf-8"), (f"{LINE}\r\n\r\n", "utf-8-sig"), (f"{LINE} \r\n", "utf-16")]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (path := tmp_path / "trace.jsonl").write_bytes(text.encode(encoding))
    assert read_texts(path) == {1: tuple(PAIR.values())}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "is empty"),
        (f"{LINE}\n{LINE[:-1]}", "line 2 of .* is not JSON"),
        ("[" * 100_000, "nests too deeply"),
        (f"[{LINE}]", "line 1 of .* must be"),
        ('{"prompt": "a", "answer": 3}', "line 1 of .* must be"),
        ('{"prompt": "a", "answer": "b"}', "an answer of 8 tokens or more"),
        (json.dumps({"prompt": "a" * 32_000, "answer": "b" * 8}), "32,008 tokens, and the limit is 32,000"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, text, message):
    (path := tmp_path / "trace.jsonl").write_text(text)
    with pytest.raises(UserError, match=message):
        tokenize(read_texts(path), lambda each: list(each.encode()))


def test_only_runs_of_eight_tokens_or_more_count_as_copied():
    assert copied([*range(20), *range(7), 99, *range(5, 14)]) == [False] * 28 + [True] * 9


def test_mtp_is_right_more_often_inside_a_copy():
    prompt = random.Random(0).choices(range(50_000), k=20_000)
    right = [drafted == token for drafted, token in zip(mtp_script(Trace(prompt, prompt), 0), prompt * 2, strict=True)]
    assert [sum(right[:20_000]) / 20_000, sum(right[20_000:]) / 20_000] == pytest.approx([0.745, 0.95], abs=0.01)
