"""Print, as JSON, a hash of the source of everything in vLLM that rigserve overrides or rebinds.

tests/patches/test_vllm_upgrade.py compares the result with the recorded one. After a vLLM upgrade, reread what that
test lists, then record the new hashes with `make overrides`.
"""

import hashlib
import importlib
import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Iterator
from functools import cached_property
from types import ModuleType
from typing import Any

import rigserve
from rigserve.patches.rebind import ABSENT, REBINDINGS

_NAMED = {
    "vllm.platforms.cuda:NvmlCudaPlatform.log_warnings": "rigserve.patches.platform:GpuPlatform.log_warnings",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.update_pp_decode_requests": "rigserve.patches.pipespec.runner",
    "vllm.v1.worker.gpu.structured_outputs:StructuredOutputsWorker.apply_grammar_bitmask": (
        "rigserve.patches.runner.stage"
    ),
    "vllm.v1.structured_output:StructuredOutputManager._fill_bitmasks": "rigserve.patches.scheduler.chunk_masks",
    "vllm.v1.structured_output:StructuredOutputManager.grammar_bitmask": "rigserve.patches.scheduler.chunk_masks",
    "vllm.v1.structured_output.backend_xgrammar:validate_xgrammar_grammar": (
        "rigserve.serve_apps.replica.checks.app_grammars"
    ),
}
"""No class shows these here: the first is a base only beside a GPU, and we change the others by assignment."""


def _our_classes() -> Iterator[type]:
    for found in pkgutil.walk_packages(rigserve.__path__, "rigserve."):
        if not found.name.endswith("__main__"):
            for _, member in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
                if member.__module__ == found.name:
                    yield member


def _function(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    return member.func if isinstance(member, cached_property) else inspect.unwrap(member)


def _replaced() -> Iterator[tuple[str, Any, str]]:
    """Yield the name of each replaced function or class, the thing itself, and the name of our replacement."""
    for row in REBINDINGS:
        if row.parameters != ABSENT:
            name = f"{row.owner}{'.' if ':' in row.owner else ':'}{row.name}"
            yield name, pkgutil.resolve_name(name), row.replacement
    for name, ours in _NAMED.items():
        yield name, pkgutil.resolve_name(name), ours
    for subclass in _our_classes():
        ours_in_order = [base for base in subclass.__mro__ if base.__module__.startswith("rigserve.")]
        for base in subclass.__mro__:
            for name, member in vars(base).items() if base.__module__.startswith("vllm.") else ():
                overrider = next((each for each in ours_in_order if name in vars(each)), None)
                if overrider and inspect.isfunction(function := _function(member)):
                    # A dataclass generates its methods from the source of the class.
                    original = base if function.__code__.co_filename == "<string>" else function
                    ours = f"{overrider.__module__}:{overrider.__name__}.{name}"
                    yield f"{base.__module__}:{base.__name__}.{name}", original, ours


def main() -> None:
    # Without a GPU, vLLM defines its Triton code only on the CPU engine's platform.
    os.environ.update(RIGSERVE_CPU_ENGINE="1", TRITON_INTERPRET="1", VLLM_LOGGING_STREAM="ext://sys.stderr")
    # Its CUDA platform imports this extension, which does not load without a driver.
    sys.modules["vllm._C_stable_libtorch"] = ModuleType("_C_stable_libtorch")
    found: dict[str, dict[str, Any]] = {}
    for name, original, ours in _replaced():
        digest = hashlib.sha256(inspect.getsource(original).encode()).hexdigest()[:16]
        entry = found.setdefault(name, {"sha256": digest, "ours": []})
        entry["ours"] = sorted({*entry["ours"], ours})
    print(json.dumps(found, indent=1, sort_keys=True))


if __name__ == "__main__":
    main()
