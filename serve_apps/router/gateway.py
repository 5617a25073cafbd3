"""Defines the router's ASGI app, which checks API keys and dispatches each route."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from rigserve.serve_apps.protocol.errors import APIError, unavailable
from rigserve.serve_apps.protocol.service import MAX_NAME_CHARACTERS, RouterSettings
from rigserve.serve_apps.protocol.tasks import first_of
from rigserve.serve_apps.router.exchange import Exchange
from rigserve.serve_apps.router.intake import Intake
from rigserve.serve_apps.router.monitoring import page
from rigserve.serve_apps.router.monitoring.merging import join_metrics
from rigserve.serve_apps.router.monitoring.router_metrics import RouterMetrics
from rigserve.serve_apps.router.monitoring.status import status
from rigserve.serve_apps.router.queueing.pool import Pool
from rigserve.serve_apps.router.queueing.sensors import Sensors
from rigserve.serve_apps.router.records.responses import ResponseStore, responses_file
from rigserve.serve_apps.router.records.usage import UsageRecorder, UsageRow, usage_file
from rigserve.serve_apps.router.requests.apis import ROUTES, Dialect, model_card, model_list, needs_failure_event
from rigserve.serve_apps.router.requests.bodies import Bodies, Receive, raise_on_disconnect
from rigserve.serve_apps.router.requests.encodings import encoding_of
from rigserve.serve_apps.router.requests.keys import Key, Keyring
from rigserve.serve_apps.router.requests.origins import cors_headers
from rigserve.serve_apps.router.requests.reply import JSON, ClientGone, Reply, Send

_MODELS, _RESPONSES = "/v1/models", "/v1/responses/"
_CLIENT_LEFT = 499
_log = logging.getLogger("ray.serve")


@dataclass
class _Call:
    id: str
    path: str
    method: str
    headers: dict[bytes, bytes]
    receive: Receive
    reply: Reply
    # These label the metrics. Each is empty or a name from our own config, so no client can add a series.
    key: str = ""
    model: str = ""
    stream: bool = False
    exchange: Exchange | None = None
    arrived_s: float = field(default_factory=time.monotonic)


class Gateway:
    def __init__(self, settings: RouterSettings, keyring: Keyring, pools: dict[str, Pool]) -> None:
        self.bodies, self.sensors, self.usage = Bodies(), Sensors(), UsageRecorder(usage_file())
        self.metrics, self._large_bodies = RouterMetrics(self.usage), asyncio.Lock()
        self.configure(settings, keyring, pools)

    def configure(self, settings: RouterSettings, keyring: Keyring, pools: dict[str, Pool]) -> None:
        """Use these for the requests that arrive from now on."""
        self.settings, self.keyring, self.pools = settings, keyring, pools
        self.metrics.follow(pools, keyring)
        self._store = ResponseStore(responses_file(), settings.store_responses) if settings.store_responses else None
        self._intake = Intake(settings.separate_caches, self._store, self.bodies, self._large_bodies)

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        path, method, headers = scope["path"], scope["method"], dict(scope["headers"])
        request_id = f"req_{secrets.token_hex(12)}"
        # OpenAI's clients read the first name, and Anthropic's the second.
        own = dict.fromkeys(("x-request-id", "request-id"), request_id)
        reply = Reply(send, _dialect(path, headers), own | cors_headers(self.settings.allow_origin, method, headers))
        call, outcome = _Call(request_id, path, method, headers, receive, reply), _CLIENT_LEFT
        try:
            await self._route(call)
            outcome = 200
        except ClientGone:
            pass
        except APIError as error:
            outcome = error.status
            await reply.refuse(error, call.stream and needs_failure_event(reply.dialect, error, headers))
        except Exception as error:
            outcome = 500
            _log.exception("The router failed on %s, a request to %r", request_id, path[:200])
            await reply.refuse(APIError(500, f"The router failed on this request ({type(error).__name__})."))
        finally:
            if route := ROUTES.get(path):
                self._record(call, route.name, outcome)

    def _record(self, call: _Call, api: str, outcome: int) -> None:
        self.metrics.answered(call.model, call.key, api, outcome)
        if not call.key:  # Or anyone who reaches the port could push the real rows out.
            return
        total_s = time.monotonic() - call.arrived_s
        row = UsageRow(call.id, time.time() - total_s, call.key, call.model, api, outcome, total_s)
        self.usage.add(row := call.exchange.measured(row) if call.exchange else row)
        tokens = row.input_tokens, row.cached_tokens, row.output_tokens
        _log.info("%s %s %d in %.1f s: %d tokens in, %d cached, %d out", call.id, api, outcome, total_s, *tokens)

    async def _route(self, call: _Call) -> None:
        reading = call.method in ("GET", "HEAD")
        if reading and call.path == "/health":
            if not any(pool.ready for pool in self.pools.values()):
                raise unavailable()
            return await call.reply.json({"status": "ok"})
        if "access-control-allow-methods" in call.reply.headers:
            return await call.reply.empty()  # A browser's preflight carries no key.
        key = self.keyring.find(_offered_keys(call.headers))
        if reading and call.path == "/status":
            # The page holds no figures. It asks for a key, since a browser cannot send one with a link.
            return await call.reply.whole(page.HTML, page.TYPE, 200 if key else 401, page.HEADERS)
        if not key:
            raise APIError(401, "Send a valid key, as `Authorization: Bearer KEY` or `x-api-key: KEY`.")
        call.key = key.name
        if key.role == "monitor" and (call.path in ROUTES or call.path.startswith(_RESPONSES)):
            raise APIError(403, "This key has the role `monitor`, which only reads the metrics and the status.")
        if call.path in ROUTES:
            if call.method != "POST":
                raise APIError(405, "This route takes POST.")
            await self._forward(call, key)
        elif call.path.startswith(_RESPONSES) and (reading or call.method == "DELETE"):
            await self._stored_response(call, key)
        elif reading and (call.path == _MODELS or call.path.startswith(f"{_MODELS}/")):
            await call.reply.json(self._models(call.reply.dialect, call.path[len(_MODELS) + 1 :]))
        elif reading and call.path == "/metrics":
            pages, cards = await self._scrape()
            own = self.metrics.collect(cards)
            await call.reply.whole(await asyncio.to_thread(join_metrics, pages, own), CONTENT_TYPE_PLAIN_0_0_4)
        elif reading and call.path == "/status.json":
            await call.reply.json(await status(self.pools, *await self._scrape()))
        elif reading and call.path == "/provenance.json":
            models = {name: await pool.provenance() for name, pool in self.pools.items() if pool.ready}
            await call.reply.json({"models": models})
        else:
            raise APIError(404, f"No such route. There are {', '.join([_MODELS, *ROUTES])}.")
        return None

    async def _forward(self, call: _Call, key: Key) -> None:
        """Read and prepare the body, have a replica answer it, and send heartbeats while a stream is silent."""

        def find_pool(model: str | None) -> Pool:
            call.model = (pool := self._pool(model)).model
            return pool

        route, reply = ROUTES[call.path], call.reply
        async with self.bodies.read(int(call.headers.get(b"content-length", 0)), call.receive) as body:
            # Browsers let any web page post some other content types to loopback without a CORS preflight.
            if call.headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != JSON.encode():
                raise APIError(400, f"Send `Content-Type: {JSON}`.")
            encoding = encoding_of(call.headers.get(b"content-encoding", b""))
            prepared = await self._intake.prepare(route, key, body, encoding, find_pool)
            parsed, call.stream = prepared.parsed, prepared.parsed.stream
            with self.bodies.holding(0 if parsed.body is body else len(parsed.body)):
                if omitted := sorted(prepared.omitted.items()):
                    reply.headers["x-rigserve-omitted"] = ", ".join(f"{kind}={count}" for kind, count in omitted)
                if route.prompt_fields:
                    call.exchange = Exchange(prepared, self.metrics, key, call.path, reply, call.id)
                    work = call.exchange.run()
                else:
                    work = prepared.pool.call_tokenizer(call.path, parsed.body)
                heartbeats = [reply.keep_alive(self.settings.heartbeat_s)] if parsed.stream else []
                answer = await first_of(work, raise_on_disconnect(call.receive), *heartbeats)
        await (reply.end() if parsed.stream else reply.whole(answer))

    async def _stored_response(self, call: _Call, key: Key) -> None:
        name = call.path.removeprefix(_RESPONSES)
        if not self._store:
            raise APIError(404, "Responses are not stored on this router.")
        if call.method == "DELETE":
            await self._store.delete(key.identity, name)
            await call.reply.json({"id": name, "object": "response.deleted", "deleted": True})
        else:
            await call.reply.whole((await self._store.get(key.identity, name)).as_json)

    def _pool(self, model: str | None) -> Pool:
        """Return the pool of the model with this name or alias. With only one model, a request may name none."""
        if not model and len(self.pools) == 1:
            return next(iter(self.pools.values()))
        if model in self.pools:
            return self.pools[model]
        if model and len(model) <= MAX_NAME_CHARACTERS:
            for pool in self.pools.values():
                if any(fnmatchcase(model, pattern) for pattern in pool.settings.aliases):
                    return pool
        problem = f"There is no model {model[:200]!r}" if model else "Name a model"
        raise APIError(404 if model else 400, f"{problem}. This router serves {', '.join(self.pools)}.", "model")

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
