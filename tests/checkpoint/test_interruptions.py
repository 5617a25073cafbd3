"""Kill the real `checkpoint convert` at random moments, and make it run out of disk space."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from tests.checkpoint.by_hand import checkpoint, contents
from tests.servers import RIGSERVE, wait_for

pytestmark = pytest.mark.long


def start(source, target, *options):
    return subprocess.Popen([*RIGSERVE, "checkpoint", "convert", source, target, *options], stderr=subprocess.PIPE)


def converting(process, target, since):
    """Return whether this run has finished its imports and opened a shard, or has ended."""
    try:
        shards = list(target.glob(".rigserve-converting/files/*.safetensors"))
        return process.poll() is not None or any(shard.stat().st_mtime > since for shard in shards)
    except FileNotFoundError:
        return True


@pytest.mark.parametrize("seed", range(3))
def test_killed_and_resumed_it_gives_the_bytes_of_an_unbroken_run(source, hybrid, tmp_path, seed):
    dice, out, before, kills = random.Random(seed), tmp_path / "out", contents(source), 0
    for _ in range(40):
        began = time.time()
        with start(source, out, "--read-mb-s", "2", "--threads", str(dice.randint(1, 3))) as process:
            wait_for(lambda: converting(process, out, began), 120, "a shard")  # noqa: B023
            time.sleep(dice.uniform(0, 1.5))
            process.send_signal(dice.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            said = process.communicate(timeout=60)[1]
        assert b"Traceback" not in said
        if (out / "config.json").exists():
            break
        kills += 1
        assert "unfinished conversion" in checkpoint("verify", out).err
    print(f"killed {kills} times")
    assert kills >= 2
    assert checkpoint("verify", out).status == checkpoint("convert", source, out).status == 0
    assert contents(out) == contents(hybrid)
    assert contents(source) == before


def test_cut_off_before_each_change_to_a_folder(source, hybrid, tmp_path):
    """A timed kill hardly ever lands among the last renames. A forked child here dies at the Nth audited event."""
    events = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
    for last in range(200):
        out = tmp_path / str(last)
        if (child := os.fork()) == 0:
            left = iter(range(last))
            sys.addaudithook(lambda event, _: event in events and next(left, None) is None and os._exit(9))  # noqa: B023
            os._exit(checkpoint("convert", source, out).status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert (checkpoint("verify", out).status == 0) == (out / "config.json").exists()
        assert checkpoint("convert", source, out).status == 0
        assert contents(out) == contents(hybrid)
        if status != 9:
            break
    assert (status, last > 25) == (0, True)


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_a_small_disk_is_refused_and_one_that_fills_is_resumed(source, hybrid, small_disk):
    out, filler = small_disk / "out", small_disk / "filler"
    filler.write_bytes(bytes(8 << 20))
    refused = checkpoint("convert", source, out)
    assert (refused.status, "its disk has 4.0 MiB free" in refused.err, out.exists()) == (2, True, False)

    filler.unlink()
    with start(source, out, "--read-mb-s", "2") as process:
        wait_for(lambda: any(out.glob(".rigserve-converting/receipts/*")), 120, "a finished shard")
        subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=64k", "count=200"], capture_output=True)
        said = process.communicate(timeout=60)[1]
    assert (process.returncode, b"is full" in said, (out / "config.json").exists()) == (2, True, False)

    filler.unlink()
    assert "Resuming" in checkpoint("convert", source, out).err
    assert contents(out) == contents(hybrid)
