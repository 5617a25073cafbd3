"""Keep Ray, vLLM and their libraries from contacting outside services."""

import inspect
import os
import site
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

QUIET_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
}


@contextmanager
def temporary_env(values: Mapping[str, str]) -> Iterator[None]:
    """Set variables for the block. Afterwards restore the whole environment, which also undoes Ray's own changes."""
    before = os.environ.copy()
    try:
        os.environ.update(values)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def no_cloud_probe() -> Iterator[None]:
    """Keep a head node that starts inside this block from probing cloud metadata addresses.

    Even with usage reports off, Ray's API server asks three metadata addresses which cloud it is on, unless its home
    folder holds a cluster config. So that one process gets a home of its own, inside Ray's session folder.
    """
    from ray._private import services

    start = services.start_api_server

    def start_in_own_home(*args: Any, **kwargs: Any) -> Any:
        home = Path(inspect.signature(start).bind(*args, **kwargs).arguments["session_dir"]) / "api_server_home"
        home.mkdir(exist_ok=True)
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        (home / ".ray").symlink_to(Path.home() / ".ray")  # It may hold the cluster's token.
        with temporary_env({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
            return start(*args, **kwargs)

    services.start_api_server = start_in_own_home
    try:
        yield
    finally:
        services.start_api_server = start
