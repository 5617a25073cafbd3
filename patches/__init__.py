"""The vLLM plugin. vLLM calls these two entry points in every process, so they import as little as they can."""

import os


def select_platform() -> str | None:
    return "patches.cpu.platform.CpuEnginePlatform" if os.environ.get("RIGSERVE_CPU_ENGINE") == "1" else None


def register() -> None:
    import patches.weights.exl3_config  # noqa: F401  It registers itself, and must come before the CPU engine's.

    if select_platform():
        from patches.cpu.platform import register_models

        register_models()
