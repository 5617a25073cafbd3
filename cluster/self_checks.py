"""Runs the plugin's checks of cards and kernels. Each has its own process, which a bad card can hang or kill."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence

from cluster.findings import Finding

LIMIT_S = 300


def self_check(name: str, uuids: Sequence[str]) -> list[Finding]:
    """With no `uuids`, it runs on the CPU."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(uuids), "TRITON_INTERPRET": str(int(not uuids))}
    command = [sys.executable, "-m", "patches.self_check", name]
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", timeout=LIMIT_S)
    except subprocess.TimeoutExpired:
        return [Finding(name, "fail", f"the check hung for {LIMIT_S} s. Look for Xids, and power-cycle the host")]
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2][:300] or f"status {done.returncode}"
        if "out of memory" in done.stderr:
            return [Finding(name, "skipped", "a card has no room for the check; run it while no model is loaded")]
        return [Finding(name, "fail", f"the check crashed ({cause}). Run `python -m patches.self_check {name}` here")]
    return [Finding(name, *each) for each in json.loads(done.stdout.splitlines()[-1])]
