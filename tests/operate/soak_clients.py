"""Play the soak's clients: those that read their whole answer, and those that misbehave."""

import asyncio
import json
import socket
import struct
import time
from collections import Counter
from contextlib import suppress

import httpx

from tests.serve_apps.router.deployed import PATHS, body_for

MODEL = "m"
ANSWER_S = 500
"""A request that has not ended after this long has hung."""
_LAST_EVENTS = {"/v1/messages": ("message_stop",), "/v1/responses": ("response.completed", "response.incomplete")}
# An OpenAI event does not tell 500 from 503, so the soak also reads the router's own count of each status.
_EVENT_STATUS = {"rate_limit_error": 429, "overloaded_error": 503, "server_error": 503}


def request_for(rng, tokens, stream):
    path = rng.choice(PATHS)
    more = {"stream": stream, "temperature": 0}
    if path not in _LAST_EVENTS:
        more |= {"ignore_eos": True} | ({"stream_options": {"include_usage": True}} if stream else {})
    return path, body_for(path, rng.randbytes(rng.randint(1, 100)).hex(), MODEL, tokens, **more)


def outcome_of(path, body, status, text):
    """Return 200 for a whole answer, or the status of a clear error. Raise for anything else."""
    if status != 200:
        assert status in (429, 503)
        assert json.loads(text)["error"]["message"]
        return status
    if body["stream"]:
        data = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
        if path not in _LAST_EVENTS:
            assert data.pop() == "[DONE]"
        last = [json.loads(each) for each in data][-1]
        if error := last.get("error"):
            assert error["message"]
            return _EVENT_STATUS[error["type"]]
    else:
        last = json.loads(text)
    if path not in _LAST_EVENTS:
        assert last["usage"]["completion_tokens"] == body["max_tokens"]
    elif body["stream"]:
        assert last["type"] in _LAST_EVENTS[path]
    else:
        assert last["usage"]["output_tokens"] > 0
    return 200


class Clients:
    def __init__(self, url):
        self.port = httpx.URL(url).port
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.AsyncClient(base_url=url, trust_env=False, timeout=ANSWER_S, limits=limits)
        self.outcomes, self.wrong, self.last_token_s = Counter(), [], 0.0
        self.unread, self.silent = [], []

    async def ask(self, rng):
        """Send one request, count how it ends, and return its status."""
        path, body = request_for(rng, rng.choice((4, 16, 64, 128)), rng.random() < 0.75)
        status, data = None, b""
        try:
            async with asyncio.timeout(ANSWER_S), self.http.stream("POST", path, json=body) as reply:
                status = reply.status_code
                async for chunk in reply.aiter_bytes():
                    data += chunk
                    if status == 200 and b"data: {" in chunk and b'"ping"' not in chunk:
                        self.last_token_s = time.monotonic()
            outcome = outcome_of(path, body, status, data.decode())
        except Exception as error:
            self.wrong.append(f"{path}, status {status}: {error!r} after {data[-400:]!r}")
            outcome = "wrong"
        self.outcomes[outcome] += 1
        return outcome

    async def drop(self, rng):
        """Reset a connection while its request is sent, queued or answered."""
        message = _message(*request_for(rng, 1000, rng.random() < 0.75))
        with self._connect() as client:
            client.sendall(message[: rng.choice((len(message), len(message), rng.randrange(len(message))))])
            await asyncio.sleep(rng.choice((0, 0.05, 1, 4)))
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def never_read(self, rng):
        """Ask for a stream of large events, and leave the connection open and unread."""
        body = body_for(PATHS[1], rng.randbytes(8).hex(), MODEL, 600, stream=True, ignore_eos=True, logprobs=20)
        self.unread.append(client := self._connect())
        client.sendall(_message(PATHS[1], body))

    async def never_send(self, rng):
        """Send nothing, half the headers or half the body, and leave the connection open."""
        message = _message(*request_for(rng, 4, True))
        self.silent.append(client := self._connect())
        client.sendall(message[: rng.choice((0, 30, len(message) - 10))])

    def still_open(self):
        """Count the silent connections that the router has not closed."""
        count = 0
        for client in self.silent:
            client.setblocking(False)
            with suppress(ConnectionError):
                try:
                    while client.recv(1 << 16):
                        continue
                except BlockingIOError:
                    count += 1
        return count

    async def aclose(self):
        for client in (*self.unread, *self.silent):
            client.close()
        await self.http.aclose()

    def _connect(self):
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        client.settimeout(10)
        client.connect(("127.0.0.1", self.port))
        return client


def _message(path, body):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data
