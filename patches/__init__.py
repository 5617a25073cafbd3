"""The vLLM plugin. vLLM calls these two entry points in every process, so they import as little as they can."""

import os


def select_platform() -> str | None:
    """Only a process that rigserve has launched has the variable. Any other keeps vLLM's own platform."""
    platforms = {"1": "rigserve.patches.cpu.platform.CpuEnginePlatform", "0": "rigserve.patches.platform.GpuPlatform"}
    return platforms.get(os.environ.get("RIGSERVE_CPU_ENGINE", ""))


def register() -> None:
    import rigserve.patches.weights.exl3_config  # noqa: F401  It registers itself, and must come before the CPU engine's.

    if os.environ.get("RIGSERVE_CPU_ENGINE") == "1":
        from rigserve.patches.cpu.platform import register_models

        register_models()
