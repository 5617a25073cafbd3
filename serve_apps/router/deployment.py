"""Runs the router as a Serve deployment.

The router listens on its own port. Serve's proxy reads a whole body before anyone has checked its key or its size, and
costs milliseconds per chunk; Serve's faster modes listen on every interface.
"""

import asyncio
import resource
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from rigserve.cluster.state.notices import report_url
from rigserve.serve_apps.protocol.ports import bind_to_node_address
from rigserve.serve_apps.protocol.service import RoutedModel, RouterSettings
from rigserve.serve_apps.router.running import RunningRouter


class Router:
    """Serve calls `reconfigure`, `check_health` and `__del__` by name."""

    async def __init__(self, *engines: DeploymentHandle) -> None:  # type: ignore[misc]
        """Serve deploys the engines because they are arguments here. A later config may have others."""
        bind_to_node_address()
        _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
        self._handles = {handle.deployment_name: handle for handle in engines}
        self._running = RunningRouter()

    async def reconfigure(self, config: dict[str, Any]) -> None:
        """Apply the settings under `router`, and under `models` those of each engine deployment.

        Serve calls this after the constructor, and for each changed config. If it raises, Serve reports the failure
        and replaces this router, once its streams have ended.
        """
        settings, application = RouterSettings(**config["router"]), serve.get_replica_context().app_name
        self._handles = {
            name: self._handles.get(name) or await asyncio.to_thread(serve.get_deployment_handle, name, application)
            for name in config["models"]
        }
        models = [(RoutedModel(**model), self._handles[name]) for name, model in config["models"].items()]
        await self._running.apply(settings, models)
        everywhere = settings.host in ("0.0.0.0", "::")
        url = settings.url_at(ray.util.get_node_ip_address() if everywhere else settings.host)
        await asyncio.to_thread(report_url, application, url)

    async def check_health(self) -> None:
        self._running.require_health()

    async def __del__(self) -> None:
        if hasattr(self, "_running"):
            await self._running.close()
