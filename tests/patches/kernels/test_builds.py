"""Every kernel compiles for the cards that we do not have, and fits them."""

import json
import os
import subprocess
import sys

import pytest

from rigserve.patches.kernels.offline import ARCHITECTURES


@pytest.mark.alone
@pytest.mark.parametrize("arch", ["sm_80", pytest.param("sm_120", marks=pytest.mark.long)])
def test_no_kernel_spills_or_exceeds_shared_memory(arch):
    command = [sys.executable, "-m", "rigserve", "bench", "kernels", "--compile", arch, "--json"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=800)
    assert result.returncode == 0, result.stderr
    builds = json.loads(result.stdout)["kernels"]

    names = "\n".join(build["name"] for build in builds if build["arch"] == arch)
    for name in (
        "attend (int8",
        "attend (fp8",
        "attend (bf16",
        "merge",
        "index_logits (group 3)",
        "index_logits_int8",
        "attend_async",
        "multiply_grouped",
        "choose_experts",
        "shared expert",
    ):
        assert name in names
    assert all(0 < build["registers"] <= 255 for build in builds)
    assert [build for build in builds if build["spill_bytes"]] == []
    assert [build for build in builds if build["shared_bytes"] > ARCHITECTURES[build["arch"]].shared_bytes] == []
