"""Times the router against a direct link to the same replica. The two take turns, so both meet the same noise."""

import asyncio
import json
import os
import re
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple

import aiohttp
from rich.console import Console

from rigserve.checkpoint.sample.model import write_sample
from rigserve.cluster.runtime.local import on_loopback
from rigserve.embedded import free_port, serving
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.plan import Layout, Stage
from rigserve.serve_apps.protocol import link
from rigserve.serve_apps.protocol.service import Service
from rigserve.serve_apps.router.requests.keys import KEYS_VARIABLE

RATE = 50
"""Each paced stream sends this many chunks per second."""

_PATH = "/v1/chat/completions"
_DUE = re.compile(rb'"due":(\d+\.\d{6})')
_DEADLINE_S = 900

Client = Callable[[bytes], AsyncIterator[bytes]]


class RouterTiming(NamedTuple):
    work: str
    direct_ms: float
    router_ms: float

    @property
    def added_ms(self) -> float:
        return self.router_ms - self.direct_ms


class _Stream(NamedTuple):
    first_byte_s: float
    delays_s: list[float]


def measure(console: Console) -> list[RouterTiming]:
    """Serve a small model on the CPU engine, and return the timings of each workload."""
    os.environ[KEYS_VARIABLE] = key = secrets.token_hex(16)
    layout = Layout(tp=1, stages=(Stage(gpu="cpu", layers=2, kernels="portable"),), context=1024, max_seqs=64)
    with tempfile.TemporaryDirectory() as folder:
        write_sample(Path(folder), layers=2, real_attention=False, seed=0)
        service = Service(served_name="m", model=folder, layout=layout, vllm_args=("--num-gpu-blocks-override=1024",))
        with serving(service, on_loopback(logical_host("local", 1), True), free_port(0), console, build=_build) as url:
            from ray import serve

            address = serve.get_deployment_handle("Engine", "rigserve").address.remote().result(timeout_s=60)
            return asyncio.run(asyncio.wait_for(_compare(address, url, key), _DEADLINE_S))


def _build(args: dict[str, Any]) -> Any:
    from rigserve.bench.paced_replica import PacedEngine
    from rigserve.serve_apps.application import application

    return application(Service.model_validate(args), PacedEngine)


def _body(text: str = "Hello", **more: object) -> bytes:
    return json.dumps({"messages": [{"role": "user", "content": text}], "stream": True, **more}).encode()


async def _compare(address: link.Address, url: str, key: str) -> list[RouterTiming]:
    # The link opens a connection for each call, so the HTTP client does too.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    async with aiohttp.ClientSession(url, connector=connector, headers=headers, raise_for_status=True) as session:

        async def direct(body: bytes) -> AsyncIterator[bytes]:
            async for frame in link.call(address, _PATH, body):
                if frame.data:
                    yield frame.data

        async def routed(body: bytes) -> AsyncIterator[bytes]:
            async with session.post(_PATH, data=body) as reply:
                async for data in reply.content.iter_any():
                    yield data

        async def both(rounds: int, streams: int, body: bytes, chunks: int = 0) -> list[list[_Stream]]:
            results: dict[Client, list[_Stream]] = {direct: [], routed: []}
            for number in range(rounds):
                for client in list(results)[:: -1 if number % 2 else 1]:
                    results[client] += await asyncio.gather(*(_time(client, body, chunks) for _ in range(streams)))
            return list(results.values())

        answer = await link.fetch(address, _PATH, _body(max_tokens=4, ignore_eos=True))
        event = answer.decode().split("\n\n")[2] + "\n\n"

        def paced(chunks: int, text: str = "Hello") -> tuple[bytes, int]:
            return _body(text, pace={"event": event, "count": chunks, "rate": RATE}), chunks

        await both(1, 8, *paced(10))
        return [
            *_rows("8 streams", await both(8, 8, *paced(2 * RATE))),
            *_rows("64 streams", await both(2, 64, *paced(10 * RATE))),
            _first_byte("A prompt of 400 kB", await both(20, 1, *paced(1, "some words " * 36_400))),
            _first_byte("A real token from vLLM", await both(40, 1, _body(max_tokens=1))),
        ]


async def _time(client: Client, body: bytes, chunks: int) -> _Stream:
    """Time one stream's first byte, and how long after it was due each chunk arrived."""
    start_s, arrivals, rest = time.monotonic(), [], b""
    async for data in client(body):
        arrivals.append((time.monotonic(), data))
    delays_s = []
    for at_s, data in arrivals:
        events, _, rest = (rest + data).rpartition(b"\n\n")
        delays_s += [at_s - float(due) for due in _DUE.findall(events)]
    if len(delays_s) != chunks:
        raise RuntimeError(f"{len(delays_s)} of {chunks} chunks arrived")
    return _Stream(arrivals[0][0] - start_s, delays_s)


def _first_byte(work: str, results: list[list[_Stream]]) -> RouterTiming:
    return RouterTiming(
        f"{work}: first byte, median", *(1e3 * median(each.first_byte_s for each in streams) for streams in results)
    )


def _rows(work: str, results: list[list[_Stream]]) -> Iterator[RouterTiming]:
    """Yield one workload's timings. The last second has its own row, which shows a client that falls behind."""

    def delays_ms(start: int) -> list[list[float]]:
        return [[1e3 * delay for stream in streams for delay in stream.delays_s[start:]] for streams in results]

    yield _first_byte(work, results)
    yield RouterTiming(f"{work}: chunk delay, median", *map(median, delays_ms(0)))
    yield RouterTiming(f"{work}: chunk delay, 99th percentile", *(quantiles(each, n=100)[-1] for each in delays_ms(0)))
    yield RouterTiming(f"{work}: chunk delay in the last second, median", *map(median, delays_ms(-RATE)))
