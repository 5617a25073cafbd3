"""Test that `checkpoint sample` reports a failed write, whichever library meets it."""

import resource

import pytest

from tests.checkpoint.by_hand import checkpoint


@pytest.mark.parametrize("room", [10, 4096, 100_000], ids=["python", "tokenizers", "safetensors"])
def test_a_write_that_fails_gives_one_line_and_leaves_nothing(tmp_path, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        done = checkpoint("sample", tmp_path / "out", "--layers", 4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (done.status, done.err) == (2, f"rigserve: cannot write {tmp_path / 'out'}: File too large\n")
    assert not any(tmp_path.iterdir())


def test_a_folder_whose_name_is_not_utf_8_is_refused(tmp_path):
    done = checkpoint("sample", tmp_path / "caf\udce9/out", "--layers", 4)
    assert (done.status, "not UTF-8" in done.err, any(tmp_path.iterdir())) == (2, True, False)
