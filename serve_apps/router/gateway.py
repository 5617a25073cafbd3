"""Defines the router's ASGI app, which checks API keys and dispatches each route."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from rigserve.serve_apps.protocol.errors import APIError, unavailable
from rigserve.serve_apps.protocol.service import RouterSettings
from rigserve.serve_apps.protocol.tasks import first_of
from rigserve.serve_apps.router.exchange import Exchange
from rigserve.serve_apps.router.monitoring import page
from rigserve.serve_apps.router.monitoring.merging import join_metrics
from rigserve.serve_apps.router.monitoring.router_metrics import RouterMetrics
from rigserve.serve_apps.router.monitoring.status import status
from rigserve.serve_apps.router.queueing.pool import Pool
from rigserve.serve_apps.router.queueing.sensors import Sensors
from rigserve.serve_apps.router.requests.apis import ROUTES, Dialect, model_card, model_list
from rigserve.serve_apps.router.requests.bodies import Bodies, Receive, raise_on_disconnect
from rigserve.serve_apps.router.requests.keys import Key, Keyring
from rigserve.serve_apps.router.requests.parsing import parse_request
from rigserve.serve_apps.router.requests.reply import JSON, ClientGone, Reply, Send

_MODELS = "/v1/models"
_READ_IN_THREAD_BYTES = 128 << 10
_CLIENT_LEFT = 499
_log = logging.getLogger("ray.serve")


@dataclass
class _Call:
    path: str
    method: str
    headers: dict[bytes, bytes]
    receive: Receive
    reply: Reply
    # These label the metrics. Each is empty or a name from our own config, so no client can add a series.
    key: str = ""
    model: str = ""


class Gateway:
    def __init__(self, settings: RouterSettings, keyring: Keyring, pools: dict[str, Pool]) -> None:
        self.settings, self.keyring, self.pools = settings, keyring, pools
        self.bodies, self.sensors, self.metrics = Bodies(), Sensors(), RouterMetrics(pools, keyring)
        self._large_bodies = asyncio.Lock()

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], dict(scope["headers"])
        call = _Call(path, scope["method"], headers, receive, Reply(send, _dialect(path, headers)))
        outcome = _CLIENT_LEFT
        try:
            await self._route(call)
            outcome = 200
        except ClientGone:
            pass
        except APIError as error:
            outcome = error.status
            await call.reply.refuse(error)
        except Exception as error:
            outcome = 500
            _log.exception("The router failed on a request to %r", path[:200])
            await call.reply.refuse(APIError(500, f"The router failed on this request ({type(error).__name__})."))
        finally:
            if route := ROUTES.get(path):
                self.metrics.answered(call.model, call.key, route.name, outcome)

    async def _route(self, call: _Call) -> None:
        reading = call.method in ("GET", "HEAD")
        if reading and call.path == "/health":
            if not any(pool.ready for pool in self.pools.values()):
                raise unavailable()
            return await call.reply.json({"status": "ok"})
        key = self.keyring.find(_offered_keys(call.headers))
        if reading and call.path == "/status":
            # The page holds no figures. It asks for a key, since a browser cannot send one with a link.
            return await call.reply.whole(page.HTML, page.TYPE, 200 if key else 401, page.HEADERS)
        if not key:
            raise APIError(401, "Send a valid key, as `Authorization: Bearer KEY` or `x-api-key: KEY`.")
        call.key = key.name
        if call.path in ROUTES:
            if call.method != "POST":
                raise APIError(405, "This route takes POST.")
            await self._forward(call, key)
        elif reading and (call.path == _MODELS or call.path.startswith(f"{_MODELS}/")):
            await call.reply.json(self._models(call.reply.dialect, call.path[len(_MODELS) + 1 :]))
        elif reading and call.path == "/metrics":
            pages, cards = await self._scrape()
            own = self.metrics.collect(cards)
            await call.reply.whole(await asyncio.to_thread(join_metrics, pages, own), CONTENT_TYPE_PLAIN_0_0_4)
        elif reading and call.path == "/status.json":
            await call.reply.json(status(self.pools, *await self._scrape()))
        elif reading and call.path == "/provenance.json":
            models = {name: await pool.provenance() for name, pool in self.pools.items() if pool.ready}
            await call.reply.json({"models": models})
        else:
            raise APIError(404, f"No such route. There are {', '.join([_MODELS, *ROUTES])}.")
        return None

    async def _forward(self, call: _Call, key: Key) -> None:
        """Read and parse the body, have a replica answer it, and send heartbeats while a stream is silent."""
        route, reply = ROUTES[call.path], call.reply
        async with self.bodies.read(int(call.headers.get(b"content-length", 0)), call.receive) as body:
            # Browsers let any web page post some other content types to loopback without a CORS preflight.
            if call.headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != JSON.encode():
                raise APIError(400, f"Send `Content-Type: {JSON}`.")
            owner = key.name if self.settings.separate_caches else None
            if len(body) < _READ_IN_THREAD_BYTES:
                parsed = parse_request(route, body, owner)
            else:
                async with self._large_bodies:  # A parsed body can take ten times its size in memory.
                    parsed = await asyncio.to_thread(parse_request, route, body, owner)
            pool = self._pool(parsed.model)
            call.model = pool.model
            if route.prompt_fields:
                work = Exchange(pool, self.metrics, key, call.path, parsed, reply).run()
            else:
                work = pool.call_tokenizer(call.path, parsed.body)
            heartbeats = [reply.keep_alive(self.settings.heartbeat_s)] if parsed.stream else []
            answer = await first_of(work, raise_on_disconnect(call.receive), *heartbeats)
        await (reply.end() if parsed.stream else reply.whole(answer))

    def _pool(self, model: str | None) -> Pool:
        """Return the named model's pool. A request may leave the name out if there is only one model."""
        if not model and len(self.pools) == 1:
            return next(iter(self.pools.values()))
        if model not in self.pools:
            problem = f"There is no model {model[:200]!r}" if model else "Name a model"
            raise APIError(404 if model else 400, f"{problem}. This router serves {', '.join(self.pools)}.", "model")
        return self.pools[model]

    def _models(self, dialect: Dialect, name: str) -> dict[str, Any]:
        pools = [self._pool(name)] if name else self.pools.values()
        cards = [model_card(dialect, pool.model, pool.ready[0].report.context) for pool in pools if pool.ready]
        if not cards:
            raise unavailable()
        return cards[0] if name else model_list(dialect, cards)

    async def _scrape(self) -> tuple[dict[str, str], Any]:
        """Return each replica's Prometheus text by its name, and the readings of all cards."""
        cards, *pages = await asyncio.gather(self.sensors.read(), *(pool.scrape() for pool in self.pools.values()))
        return {name: text for each in pages for name, text in each.items()}, cards  # type: ignore[attr-defined]


def _dialect(path: str, headers: dict[bytes, bytes]) -> Dialect:
    if path in ROUTES:
        return ROUTES[path].dialect
    return "anthropic" if b"anthropic-version" in headers or path.startswith("/v1/messages") else "openai"


def _offered_keys(headers: dict[bytes, bytes]) -> list[bytes]:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return [headers.get(b"x-api-key", b"").strip(), token.strip() if scheme.lower() == b"bearer" else b""]
