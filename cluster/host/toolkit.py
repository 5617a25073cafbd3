"""Check that a host has the CUDA software that vLLM's own kernels need: a new enough driver, and for some, nvcc."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from rigserve.placement.hardware.cards import GpuSpec
from rigserve.placement.models.families.glm5 import stock_sparse_caches

STOCK_NVCC = (12, 9)
"""vLLM's indexer compiles through DeepGEMM on every card, and DeepGEMM stops the engine with an older nvcc."""
_ANSWER_S = 30
_ASK_LIBCUDA = """
import ctypes
cuda, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
print(0 if cuda.cuInit(0) or cuda.cuDriverGetVersion(ctypes.byref(version)) else version.value)
"""


def _output(command: list[str], env: Mapping[str, str]) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=_ANSWER_S).stdout
    return ""


@functools.cache
def loaded_cuda_version(library_path: str) -> int:
    """Return the CUDA version, such as 13020, of the driver library that a rank would load, or 0 if it does not start.

    NVIDIA's compatibility libraries on LD_LIBRARY_PATH make it newer than the installed driver's.
    """
    env = {**os.environ, "LD_LIBRARY_PATH": library_path}
    return int(_output([sys.executable, "-S", "-c", _ASK_LIBCUDA], env) or 0)


def _nvcc(env: Mapping[str, str]) -> str | None:
    """Find nvcc where DeepGEMM and FlashInfer look for it, in the same order."""
    if home := env.get("CUDA_HOME") or env.get("CUDA_PATH"):
        return shutil.which(Path(home, "bin", "nvcc"))
    return shutil.which("nvcc", path=env.get("PATH", "")) or shutil.which("/usr/local/cuda/bin/nvcc")


def stock_problem(card: GpuSpec, env: Mapping[str, str]) -> str | None:
    """Return why vLLM's own sparse attention cannot start on this card with the environment `env`, or None."""
    if not stock_sparse_caches(card.sm):
        return f"vLLM has no sparse attention for sm_{card.sm}"
    wanted = "they need nvcc {}.{} or later".format(*STOCK_NVCC)
    if not (nvcc := _nvcc(env)):
        return f"{wanted}, and the host has none. Install a CUDA toolkit and name it in CUDA_HOME, in the host's `env`"
    release = re.search(r"release (\d+)\.(\d+)", _output([str(nvcc), "--version"], env))
    if not release or (int(release[1]), int(release[2])) < STOCK_NVCC:
        found = f"is {release[0]}" if release else "does not run"
        return f"{wanted}, and {nvcc} {found}. Name a newer CUDA toolkit in CUDA_HOME, in the host's `env`"
    if card.sm >= 100 and not (shutil.which("ninja", path=env.get("PATH", "")) or find_spec("flashinfer_cubin")):
        return "FlashInfer builds them with `ninja`, which is not on the PATH"
    return None
