"""These tests run `rigserve bench pipeline`, and check its tokens and its scripted acceptance."""

import json

import pytest

from tests.servers import rigserve

pytestmark = [pytest.mark.engine, pytest.mark.long]


def test_the_paced_benchmark_gives_both_sides_the_published_acceptance():
    done = rigserve("bench", "pipeline", "--scale", 1, "--json", timeout=800)
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert report["tokens_equal"]
    for case in ("one_stream", "eight_streams", "eight_staggered"):
        assert [report[case][side]["accepted"] for side in ("ours", "stock")] == pytest.approx([1.3, 1.3], abs=0.05)
        assert report[case]["speedup"] > 0
    assert report["one_stream"]["ours"]["stood"] == pytest.approx(1 / 3, abs=0.03)


def test_two_traces_with_a_grammar_are_replayed_and_copied_up_to_their_changes(tmp_path):
    old = "".join(f"value_{number} = read({number * 37})\n" for number in range(12))
    lines = [{"prompt": f"{name}:\n{old}", "answer": old.replace(name, "changed")} for name in ("value_5", "value_8")]
    (trace := tmp_path / "trace.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    flags = ("--trace", trace, "--streams", 2, "--tools", "--scale", 1, "--json")
    done = rigserve("bench", "pipeline", *flags, timeout=800)
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert report["tokens_equal"]
    ours = report["trace"]["ours"]
    assert report["trace"]["tokens"] / 2 < ours["context_accepted"] < ours["context_drafted"]
