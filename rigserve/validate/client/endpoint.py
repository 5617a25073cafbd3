"""This module is the HTTP client for the server under test. Every request has a deadline and a size limit."""

import asyncio
import json
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any

import httpx
from httpx_sse import EventSource

from rigserve.common.errors import UserError
from rigserve.common.unicode import well_formed, well_formed_json

CHAT, COMPLETIONS = "/chat/completions", "/completions"
MAX_REPLY_BYTES = 256 << 20
_SHORT_S = 20


class RequestError(Exception):
    """A request failed. The message holds no API key or address, so it is safe to store in a report."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def unsupported(self) -> bool:
        """Whether the status means that the server does not support this kind of request."""
        return self.status in (400, 404, 405, 415, 422, 501)


def _api_url(text: str) -> httpx.URL:
    """Return the API's base URL, such as `http://host:8000/v1`, from the address that the user gave."""
    text = text.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 65536:
        raise UserError("URL must be the server's address, such as http://localhost:8000")
    if url.userinfo or url.query:
        raise UserError("URL takes no user name or query; give a key with --api-key")
    path = re.sub(r"(/chat/completions|/completions|/models)?/*$", "", url.path, count=1)
    return url.copy_with(path=path if re.search(r"/v\d", path) else f"{path}/v1", fragment=None)


class Endpoint:
    """An endpoint sends requests to one model of an OpenAI-compatible server. Call `open` first."""

    model = ""
    """This is the model's id as it is shown and stored."""
    _model_id = ""
    """This is the id as the server spells it, which may hold a lone surrogate."""
    model_card: dict[str, Any]
    """This is the model's entry in `/v1/models`."""

    def __init__(self, url: str, key: str | None, timeout_s: float) -> None:
        self.url, self._key, self.timeout_s = _api_url(url), (key or "").strip(), timeout_s
        if not re.fullmatch(r"[!-~]*", self._key):
            raise UserError("the API key may hold only printable ASCII characters, and no spaces")
        self.root = self.url.copy_with(path=re.sub(r"/v\d.*", "", self.url.path))
        self._aliases: dict[str, str] = {}
        self._http = httpx.AsyncClient(
            headers={"authorization": f"Bearer {self._key}"} if self._key else {},
            # A proxy would be measured along with the server, and a limit on connections would queue streams here.
            trust_env=False,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
            verify=ssl.create_default_context(),
            timeout=httpx.Timeout(timeout_s, connect=_SHORT_S),
        )

    async def open(self, model: str | None) -> None:
        """Check that the server answers, and select `model`, or else the first model that the server lists."""
        try:
            listed = self._parse(await self._read_body("GET", f"{self.url}/models"), json.loads).get("data")
        except RequestError as error:
            if error.status in (401, 403):
                raise UserError("the server wants a valid key; give --api-key, or set RIGSERVE_API_KEYS") from None
            if not (model and error.unsupported):
                hint = "; check the address, or name the model with --model" if error.unsupported else ""
                raise UserError(f"cannot list the models at {self.url}: {error}{hint}") from None
            listed = []
        cards = {str(c["id"]): c for c in listed if isinstance(c, dict) and "id" in c} if type(listed) is list else {}
        if not (model or cards):
            raise UserError(f"{self.url} lists no model; name one with --model")
        if model and cards and model not in cards:
            raise UserError(f"the server has no model {model!r}; it has {', '.join(map(repr, list(cards)[:10]))}")
        self._model_id = model or next(iter(cards))
        self.model, self.model_card = well_formed(self._model_id), cards.get(self._model_id, {})

    async def close(self) -> None:
        await self._http.aclose()

    @property
    def context(self) -> int | None:
        return limit if type(limit := self.model_card.get("max_model_len")) is int and limit > 0 else None

    def max_tokens_for(self, prompt_tokens: int, wanted: int) -> int:
        """Return `wanted`, reduced if the prompt leaves less than that of the server's context."""
        return max(1, min(wanted, self.context - prompt_tokens)) if self.context else wanted

    def alias(self, host: str) -> str:
        """Return a stable alias such as `host1`, because a host's name may be its address and reports get shared."""
        return self._aliases.setdefault(host, f"host{len(self._aliases) + 1}")

    def scrub(self, text: str) -> str:
        """Remove the API key, addresses and host names from `text`, and shorten it to one line."""
        text = text.replace(self._key, "[key]") if self._key else text
        addresses = (
            r"\w+://\S+",
            r"\b\d{1,3}(\.\d{1,3}){3}\b",
            r"\b[0-9a-f]{1,4}(:[0-9a-f]{0,4}){2,7}",
            *(rf"(?<!\w){re.escape(host)}(?!\w)" for host in (self.url.host, *self._aliases) if host),
        )
        return " ".join(re.sub("|".join(addresses), "[address]", text[:2000], flags=re.IGNORECASE).split())[:300]

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        request = {"model": self._model_id, **body}
        return self._parse(await self._read_body("POST", f"{self.url}{path}", request, self.timeout_s))

    async def get_page(self, path: str) -> bytes:
        """Fetch a page outside the API, such as `/metrics`. Return no bytes if the request fails."""
        with suppress(RequestError):
            return await self._read_body("GET", str(self.root.copy_with(path=self.root.path.rstrip("/") + path)))
        return b""

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        """Send a streaming request, and yield the JSON object in each server-sent event as it arrives."""
        request = {"model": self._model_id, "stream": True, **body}
        async with self._request("POST", f"{self.url}{path}", request, self.timeout_s) as parts:
            # httpx-sse has no size limit and insists on this content type, so it reads `parts` and not the real reply.
            reply = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=self._event_bytes(parts))
            async for event in EventSource(reply).aiter_sse():
                if event.data.strip() not in ("", "[DONE]"):
                    yield self._parse(event.data.encode())

    async def _event_bytes(self, parts: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Pass on a stream's bytes with a blank line after every line, and refuse a reply that is plain JSON.

        httpx-sse holds an event back until a blank line follows it. Some servers send that line late or never, which
        would delay or lose their tokens.
        """
        first = True
        async for part in parts:
            if first and part.lstrip().startswith(b"{"):
                self._parse(part + b"".join([more async for more in parts]))  # This raises if it is an error message.
                raise RequestError("it answers with plain JSON", HTTPStatus.NOT_IMPLEMENTED)
            first = first and not part.strip()
            yield re.sub(rb"[\r\n]+", b"\n\n", part)

    async def _read_body(self, method: str, url: str, body: object = None, limit_s: float = _SHORT_S) -> bytes:
        async with self._request(method, url, body, limit_s) as parts:
            return b"".join([part async for part in parts])

    def _parse(self, data: bytes, loads: Callable[[bytes], Any] = well_formed_json) -> dict[str, Any]:
        try:
            value = loads(data)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise RequestError("the reply is not a JSON object")
        if value.get("error"):
            raise RequestError(self._error_message(data))
        return value

    def _error_message(self, data: bytes) -> str:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return self.scrub(str(well_formed_json(data)["error"]["message"]))
        return self.scrub(data.decode(errors="replace"))

    @asynccontextmanager
    async def _request(
        self, method: str, url: str, body: object, limit_s: float
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield the reply's body in parts. A timeout, a broken connection or an error status raises RequestError."""
        # httpx would encode the JSON as UTF-8, which cannot hold a lone surrogate.
        content, headers = (None, {}) if body is None else (json.dumps(body), {"content-type": "application/json"})
        try:
            async with (
                asyncio.timeout(limit_s),
                self._http.stream(method, url, content=content, headers=headers) as reply,
                aclosing(_bounded(reply)) as parts,
            ):
                if not reply.is_success:
                    message = self._error_message(b"".join([part async for part in parts]))
                    raise RequestError(f"status {reply.status_code}: {message}", reply.status_code)
                yield parts
        except (TimeoutError, httpx.TimeoutException):
            raise RequestError(f"no complete answer within {limit_s:g} s") from None
        except httpx.HTTPError as error:
            raise RequestError(f"the connection failed: {self.scrub(str(error) or type(error).__name__)}") from None


async def _bounded(reply: httpx.Response) -> AsyncGenerator[bytes]:
    size = 0
    async for part in reply.aiter_bytes():
        if (size := size + len(part)) > MAX_REPLY_BYTES:
            raise RequestError(f"the reply is larger than the limit of {MAX_REPLY_BYTES >> 20} MiB")
        yield part
