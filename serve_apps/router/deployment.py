"""Runs the router as a Serve deployment.

The router listens on its own port. Serve's proxy reads a whole body before anyone has checked its key or its size, and
costs milliseconds per chunk; Serve's faster modes listen on every interface.
"""

import asyncio
import errno
import resource
import socket
import time
import traceback

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from rigserve.cluster.state.notices import report_url
from rigserve.common.errors import StartError
from rigserve.serve_apps.protocol.ports import bind_to_node_address, listen
from rigserve.serve_apps.protocol.service import RoutedModel, RouterSettings
from rigserve.serve_apps.router.gateway import Gateway
from rigserve.serve_apps.router.queueing.admission import Admission
from rigserve.serve_apps.router.queueing.pool import Pool
from rigserve.serve_apps.router.queueing.power import PowerLimiter
from rigserve.serve_apps.router.requests.keys import Keyring
from rigserve.serve_apps.router.server.connections import HttpServer, Limits
from rigserve.serve_apps.router.server.tls import Certificate

_RELOAD_S = 1
_PORT_S = 30


class Router:
    """Owns the HTTP server and the background tasks. Serve calls `check_health` and `__del__` by name."""

    async def __init__(self, settings: RouterSettings, models: list[tuple[RoutedModel, DeploymentHandle]]) -> None:  # type: ignore[misc]
        bind_to_node_address()
        _, files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
        self.keyring = Keyring(settings.key_file)
        self.keyring.log_warnings()
        settings.require_keys(self.keyring.required)
        pools = {
            model.served_name: Pool(model, handle, Admission(settings.max_queued, settings.queue_timeout_s))
            for model, handle in models
        }
        self.gateway = Gateway(settings, self.keyring, pools)
        self.certificate = Certificate.of(settings.tls_cert, settings.tls_key)
        work = self._reload(), self.gateway.usage.write_forever(), *(pool.watch() for pool in pools.values())
        self._tasks = [asyncio.create_task(each) for each in work]
        if settings.power_limit_w:
            queues = [pool.admission for pool in pools.values()]
            power_limiter = PowerLimiter(settings.power_limit_w, settings.power_meter, self.gateway.sensors, queues)
            self.gateway.metrics.power_limiter = power_limiter
            self._tasks.append(asyncio.create_task(power_limiter.watch()))
        # Each running request also has a link to its replica.
        limits = Limits(connections=min(Limits().connections, files // 2))
        self.server = HttpServer(self.gateway, limits, self.certificate)
        self._serving = asyncio.create_task(self.server.serve(await _take_port(settings.host, settings.port)))
        self._tasks.append(self._serving)
        everywhere = settings.host in ("0.0.0.0", "::")
        url = settings.url_at(ray.util.get_node_ip_address() if everywhere else settings.host)
        await asyncio.to_thread(report_url, serve.get_replica_context().app_name, url)

    async def _reload(self) -> None:
        while True:
            await asyncio.sleep(_RELOAD_S)
            await asyncio.to_thread(self.keyring.reload)
            if self.certificate:
                await asyncio.to_thread(self.certificate.reload)

    async def check_health(self) -> None:
        for task in self._tasks:
            if task.done():
                # Serve drops an exception's cause.
                cause = "".join(traceback.format_exception(task.exception()))
                raise RuntimeError(f"a task of the router has ended:\n{cause}")

    async def __del__(self) -> None:
        """Free the port for the next router at once, and then let open requests finish."""
        if hasattr(self, "_serving"):
            for pool in self.gateway.pools.values():
                pool.close()
            self.server.stop()
            await self._serving
            await self.gateway.usage.flush()


async def _take_port(host: str, port: int) -> socket.socket:
    """Listen on the port, and retry while it is in use. The previous router may hold it for a few more seconds."""
    deadline = time.monotonic() + _PORT_S
    while True:
        try:
            return listen(host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise StartError(f"the router cannot listen on {host}, port {port}: {error.strerror}") from None
        await asyncio.sleep(0.2)
