"""Formats the flags and variables with which a replica would start vLLM, for `rigserve plan --launch`."""

import shlex
from collections.abc import Mapping
from typing import Any

from rigserve.placement.launch.settings import Launch


def launch_data(launch: Launch, config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "vllm_args": launch.vllm_args(config),
        "env": {host: launch.host_env(host) for host in launch.host_settings},
    }


def launch_text(data: Mapping[str, Any]) -> str:
    """Format the result of `launch_data` with one flag or variable on each line, quoted for a shell."""
    sections = {"vLLM's flags": [shlex.quote(arg) for arg in data["vllm_args"]]}
    for host, env in data["env"].items():
        sections[f"Environment on host {host}"] = [f"{name}={shlex.quote(env[name])}" for name in sorted(env)]
    return "\n".join("\n  ".join([f"\n{title}", *lines]) for title, lines in sections.items())
