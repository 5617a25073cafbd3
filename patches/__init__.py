"""This package is the vLLM plugin: the scheduler, workers, loader, executor, kernels and CPU engine.

It may import `placement`, `common`, vLLM and Ray core. vLLM calls the two entry points below in every process, so they
import as little as they can.
"""

import os


def select_platform() -> str | None:
    """Name our platform class in a process that rigserve launched. Any other process keeps vLLM's own platform."""
    platforms = {"1": "rigserve.patches.cpu.platform.CpuEnginePlatform", "0": "rigserve.patches.platform.GpuPlatform"}
    return platforms.get(os.environ.get("RIGSERVE_CPU_ENGINE", ""))


def register() -> None:
    """Register the EXL3 quantisation config and, on the CPU engine, the model classes."""
    import rigserve.patches.weights.exl3_config  # noqa: F401  It must register before the CPU engine's config.

    if os.environ.get("RIGSERVE_CPU_ENGINE") == "1":
        from rigserve.patches.cpu.platform import register_models

        register_models()
