"""This test runs `rigserve bench pipeline`, and checks its tokens and its scripted acceptance."""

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
