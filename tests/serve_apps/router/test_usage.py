"""The record of use agrees with what clients were told, over HTTPS, and outlasts a killed router."""

import asyncio
import json
import random
import ssl
import time
from collections import Counter

import httpx
import pytest

from tests.certificates import write_certificate
from tests.serve_apps.router.deployed import PATHS, SOLO, body_for
from tests.servers import Server, rigserve, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.alone, pytest.mark.long]

REQUESTS, AT_ONCE = 10_000, 96
COLUMNS = ("input_tokens", "cached_tokens", "output_tokens")


def told(text, stream):
    """Return the tokens in, cached and out, as any of the APIs reports them."""
    lines = [line.removeprefix("data: ") for line in text.split("\n") if '"usage":{' in line] if stream else [text]
    value = json.loads(lines[-1])
    usage = value.get("response", value)["usage"]
    if "cache_read_input_tokens" in usage:
        cached = usage["cache_read_input_tokens"]
        return (
            usage["input_tokens"] + cached + usage.get("cache_creation_input_tokens", 0),
            cached,
            usage["output_tokens"],
        )
    given, made = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    return usage[f"{given}_tokens"], usage[f"{given}_tokens_details"]["cached_tokens"], usage[f"{made}_tokens"]


async def ask_all(url, context, keys, numbers):
    """Return, by each request's id, its key, when it ended, and its usage, which is None if the client hung up."""
    seen = {}

    async def ask(client, number):
        rng = random.Random(number)
        path, name, hangs_up = rng.choice(PATHS), rng.choice(list(keys)), rng.random() < 0.05
        stream = hangs_up or rng.random() < 0.5
        text = "x" if hangs_up else "Shared. " * 9 * (number % 10 == 0) + str(number)
        body = body_for(path, text, tokens=1000 if hangs_up else rng.randint(1, 3), stream=stream)
        body |= {"stream_options": {"include_usage": True}} if stream and path in PATHS[:2] else {}
        async with client.stream("POST", path, json=body, headers={"x-api-key": keys[name]}) as reply:
            assert reply.status_code == 200, await reply.aread()
            usage = None if hangs_up else told((await reply.aread()).decode(), stream)
            seen[reply.headers["x-request-id"]] = name, time.time(), usage

    async def one_connection():
        async with httpx.AsyncClient(base_url=url, verify=context, trust_env=False, timeout=120) as client:
            for number in numbers:
                await ask(client, number)

    return seen, await asyncio.gather(*(one_connection() for _ in range(AT_ONCE)), return_exceptions=True)


@pytest.mark.timeout(1800)
def test_ten_thousand_requests_with_disconnects_and_then_a_killed_router(tmp_path):
    from tests.serve_apps.router.parrot import write_parrot

    def usage(*flags):
        return json.loads(rigserve("usage", "--json", *flags, RIGSERVE_STATE_DIR=str(tmp_path)).stdout)

    def rows():
        return {row["id"]: row for row in usage("--slow", "--limit", 10**6)["requests"]}

    key_file, tls = tmp_path / "keys.yaml", write_certificate(tmp_path)
    keys = {name: rigserve("keys", "add", name, "--key-file", key_file).stdout.strip() for name in ("one", "two")}
    options = ("--served-name", SOLO, "--max-seqs", 64, "--mtp", 0, "--key-file", key_file, "--store-responses", "4MB")
    secure, context = ("--tls-cert", tls["tls_cert"], "--tls-key", tls["tls_key"]), ssl.create_default_context()
    context.load_verify_locations(tls["tls_cert"])
    env = {"CUDA_VISIBLE_DEVICES": "", "RIGSERVE_STATE_DIR": str(tmp_path)}
    with Server(write_parrot(tmp_path / "parrot"), *options, *secure, **env) as server:
        seen, failures = asyncio.run(ask_all(url := server.api.url, context, keys, iter(range(REQUESTS))))
        assert (len(seen), set(failures)) == (REQUESTS, {None})
        recorded = wait_for(lambda: len(found := rows()) >= REQUESTS and found, 30, "every row")
        assert recorded.keys() == seen.keys()
        wanted = Counter()
        for request_id, (name, _, tokens) in seen.items():
            row = recorded[request_id]
            own = tuple(row[column] for column in COLUMNS)
            assert (row["key"], row["status"], own) == (name, 200 if tokens else 499, tokens or own)
            wanted.update({(name, column): count for column, count in zip(COLUMNS, own, strict=True)})
        summed = Counter()
        for day in usage()["totals"]:
            summed.update({(day["key"], column): day[column] for column in COLUMNS})
        assert summed == wanted and all(wanted.values())
        print(f"{sum(not tokens for *_, tokens in seen.values())} of {REQUESTS} requests hung up; {dict(summed)}")

        client = httpx.Client(base_url=url, verify=context, trust_env=False, headers={"x-api-key": keys["one"]})
        router = next(each for each in server.processes if "rigserve:Router" in " ".join(each.cmdline()))

        async def load_and_kill():
            asking = asyncio.create_task(ask_all(url, context, keys, iter(range(REQUESTS, 10**6))))
            await asyncio.sleep(10)
            stored = (await asyncio.to_thread(client.post, PATHS[2], json=body_for(PATHS[2], "Hi", tokens=2))).json()
            router.kill()
            return time.time(), stored, (await asking)[0]

        killed_at, stored, seen = asyncio.run(load_and_kill())
        recorded = rows()
        lost_s = [killed_at - ended for name, (_, ended, tokens) in seen.items() if tokens and name not in recorded]
        print(f"{len(lost_s)} of {len(seen)} rows were lost, the oldest {max(lost_s, default=0):.2f} s before the kill")
        assert len(seen) > 50 and max(lost_s, default=0) < 1

        def retrieved():
            try:
                return client.get(f"/v1/responses/{stored['id']}").json()
            except httpx.TransportError:
                return None

        assert wait_for(retrieved, 120, "the next router") == stored
