"""Holds the parts of a running router, and changes their settings without ending a request."""

import asyncio
import errno
import resource
import socket
import time
import traceback
from collections.abc import Coroutine, Sequence
from typing import Any

from rigserve.common.errors import StartError
from rigserve.serve_apps.protocol.ports import listen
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


def _socket_settings(settings: RouterSettings) -> tuple[object, ...]:
    return settings.host, settings.port, settings.tls_cert, settings.tls_key


class RunningRouter:
    def __init__(self) -> None:
        """Create a router that has no models and does not listen yet. Call `apply` next."""
        self.gateway = Gateway(RouterSettings(), Keyring(None), {})
        self._server: HttpServer | None = None
        self._certificate: Certificate | None = None
        self._limiting_power: asyncio.Task[None] | None = None
        self._serving: set[asyncio.Task[None]] = set()
        """A server on an earlier address stays here until its requests have ended."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._start(self._reload_files())
        self._start(self.gateway.usage.write_forever())

    async def apply(self, settings: RouterSettings, models: Sequence[tuple[RoutedModel, Any]]) -> None:
        """Take these settings, and these models with their Serve handles.

        Raises `UserError` for a bad file, before anything has changed, and `StartError` if the port cannot be had.
        """
        earlier, keyring = self.gateway.settings, self.gateway.keyring
        if not self._server or settings.key_file != earlier.key_file:
            keyring = await asyncio.to_thread(Keyring, settings.key_file)
            keyring.log_warnings()
        settings.require_keys(keyring.required)
        if moves := not self._server or _socket_settings(settings) != _socket_settings(earlier):
            self._certificate = await asyncio.to_thread(Certificate.of, settings.tls_cert, settings.tls_key)
            if self._server:
                await self._server.stop()  # This comes first, since the new keys may not suit the old address.
        self.gateway.configure(settings, keyring, self._pools_for(settings, models))
        self._limit_power(settings)
        if moves:
            # Each running request also has a link to its replica.
            limits = Limits(connections=min(Limits().connections, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2))
            listener = await _take_port(settings.host, settings.port)
            self._server = HttpServer(self.gateway, limits, self._certificate)
            self._serving.add(serving := self._start(self._server.serve(listener)))
            serving.add_done_callback(self._serving.discard)

    def _pools_for(self, settings: RouterSettings, models: Sequence[tuple[RoutedModel, Any]]) -> dict[str, Pool]:
        """Keep the pool of each model that stays, make one for each new model, and close the others."""
        earlier, pools = dict(self.gateway.pools), {}
        for model, handle in models:
            if not (pool := earlier.pop(model.served_name, None)):
                pool = Pool(model, handle, Admission(settings.max_queued, settings.queue_timeout_s))
                self._start(pool.watch())
            pool.settings, pool.handle, queue = model, handle, pool.admission
            queue.max_queued, queue.timeout_s = settings.max_queued, settings.queue_timeout_s
            queue.restart_wait_s = settings.restart_wait_s
            pools[model.served_name] = pool
        for pool in earlier.values():
            pool.close()
        return pools

    def _limit_power(self, settings: RouterSettings) -> None:
        if self._limiting_power:
            self._limiting_power.cancel()
        queues, limiter = [pool.admission for pool in self.gateway.pools.values()], None
        if settings.power_limit_w:
            limiter = PowerLimiter(settings.power_limit_w, settings.power_meter, self.gateway.sensors, queues)
            self._limiting_power = self._start(limiter.watch())
        else:
            for queue in queues:
                queue.headroom = 1
        self.gateway.metrics.power_limiter = limiter

    async def _reload_files(self) -> None:
        while True:
            await asyncio.sleep(_RELOAD_S)
            await asyncio.to_thread(self.gateway.keyring.reload)
            if self._certificate:
                await asyncio.to_thread(self._certificate.reload)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_end)
        return task

    def _on_end(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self._failure = self._failure or task.exception()

    def require_health(self) -> None:
        if self._failure:
            # Serve drops an exception's cause.
            raise RuntimeError(
                f"a task of the router has failed:\n{''.join(traceback.format_exception(self._failure))}"
            )

    async def close(self) -> None:
        """Free the port for the next router at once, and then let open requests finish."""
        for pool in self.gateway.pools.values():
            pool.close()
        if self._server:
            await self._server.stop()
        await asyncio.gather(*self._serving)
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
