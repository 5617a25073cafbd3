"""Runs a router on real sockets, with its real uvicorn, gateway and links. Only vLLM's app and Serve are fakes."""

import asyncio
import functools
import inspect
import json
import socket
from contextlib import ExitStack, suppress

import httpx
import pytest

from rigserve.serve_apps.protocol.ports import listen
from rigserve.serve_apps.protocol.service import RouterSettings
from rigserve.serve_apps.replica.meter import METER
from rigserve.serve_apps.router.gateway import Gateway
from rigserve.serve_apps.router.queueing import pool as pool_module
from rigserve.serve_apps.router.requests.keys import KEYS_VARIABLE, Keyring
from rigserve.serve_apps.router.server.connections import HttpServer, Limits
from rigserve.serve_apps.router.server.tls import Certificate
from tests.serve_apps.router.queueing.test_pool import TICK_S, FakeDeployment


def post(chunks=10**6, size=20, stream=True):
    body = json.dumps({"prompt": "Hi", "stream": stream, "chunks": chunks, "size": size}).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


async def generate(scope, receive, send):
    """Stand in for vLLM's app, and send the chunks that the body asks for at one each tick."""
    asked, meter = json.loads((await receive())["body"]), METER.get()
    meter.prompt, gone = 2, asyncio.ensure_future(receive())
    meter.on_prompt()
    await send({"type": "http.response.start", "status": 200})
    while meter.dry_run or meter.generated < asked["chunks"]:
        if (await asyncio.wait([gone], timeout=TICK_S))[0]:
            return
        if not meter.dry_run:
            meter.started, meter.generated = True, meter.generated + 1
            await send({"type": "http.response.body", "body": b"~" * asked["size"], "more_body": True})
    await send({"type": "http.response.body"})


class Site(ExitStack):
    """Runs a router in front of one replica, which has one sequence."""

    async def start(self, host, limits, settings, certificate):
        self.deployment = FakeDeployment()
        self.pool, self.listener = self.deployment.pool, listen(host, 0)
        self.gateway = Gateway(settings, Keyring(settings.key_file), {"m": self.pool})
        self.server = HttpServer(self.gateway, Limits(check_s=2 * TICK_S, **limits), certificate)
        self.callback(asyncio.create_task(self.pool.watch()).cancel)
        self.replica = await self.deployment.start("a")
        self.replica.app = generate
        self.callback(self.replica.close)
        self.serving = asyncio.create_task(self.server.serve(self.listener))

    def connect(self, data=b"", buffer_bytes=None):
        client = self.enter_context(socket.socket(self.listener.family))
        if buffer_bytes:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer_bytes)
        client.connect(self.listener.getsockname())
        client.sendall(data)
        client.setblocking(False)
        return client

    def client(self, scheme="http", verify=False, **headers):
        url = f"{scheme}://127.0.0.1:{self.listener.getsockname()[1]}"
        return httpx.AsyncClient(base_url=url, trust_env=False, verify=verify, headers=headers)

    @property
    def running(self):
        return len(self.pool.replicas["a"].capacity.running)

    def answered(self, status):
        samples = (sample for metric in self.gateway.metrics.collect([]) for sample in metric.samples)
        counts = (each for each in samples if each.name == "rigserve_requests_total")
        return sum(each.value for each in counts if each.labels["status"] == str(status))


def with_site(**limits):
    """Run an async test with a `Site`. Its arguments `host`, `router` and `new_loop`, if it has them, shape that."""

    def decorate(test):
        async def run(fixtures):
            with Site() as site:
                settings = RouterSettings(**fixtures.get("router", {}))
                certificate = Certificate.of(settings.tls_cert, settings.tls_key)
                await site.start(fixtures.get("host", "127.0.0.1"), limits, settings, certificate)
                await asyncio.wait_for(test(site, **fixtures), 10)
            if not site.serving.cancel():
                site.serving.result()

        @functools.wraps(test)
        def wrapper(**fixtures):
            with pytest.MonkeyPatch.context() as patch, asyncio.Runner(loop_factory=fixtures.get("new_loop")) as runner:
                patch.setattr(pool_module, "POLL_S", TICK_S)
                patch.setattr(pool_module, "_DISCOVER_S", TICK_S)
                patch.delenv(KEYS_VARIABLE, raising=False)
                runner.run(run(fixtures))

        wrapper.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
        return wrapper

    return decorate


async def read(client, end=None, size=1 << 20, pause_s=0):
    """Return what arrives until it ends with `end`, or until the connection closes."""
    data = bytearray()
    with suppress(ConnectionResetError):
        while not (end and data.endswith(end)) and (part := await asyncio.get_running_loop().sock_recv(client, size)):
            data += part
            await asyncio.sleep(pause_s)
    return bytes(data)
