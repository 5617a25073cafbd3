"""Keep Ray, vLLM and their libraries from calling out."""

import inspect
import os
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

QUIET_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
}


@contextmanager
def no_cloud_probe() -> Iterator[None]:
    """Wrap the start of a head node.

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
        with mock.patch.dict(os.environ, HOME=str(home), PYTHONUSERBASE=site.getuserbase()):
            return start(*args, **kwargs)

    with mock.patch.object(services, "start_api_server", start_in_own_home):
        yield
