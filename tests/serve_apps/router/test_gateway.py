"""Tests keys' roles, aliases, encodings, origins, TLS and request ids, on a router whose replica is a fake."""

import asyncio
import gzip
import json
import ssl
from pathlib import Path

import pytest
import uvloop
from backports import zstd

from rigserve.common.errors import UserError
from rigserve.configs.key_file import add_key
from rigserve.operate.usage import UsageRecord
from rigserve.serve_apps.router.records.usage import usage_file
from rigserve.serve_apps.router.requests import encodings
from rigserve.serve_apps.router.requests.bodies import MAX_BODY_BYTES
from rigserve.serve_apps.router.server.tls import Certificate
from tests.certificates import write_certificate
from tests.serve_apps.router.fake_site import generate, post, read, with_site
from tests.serve_apps.router.queueing.test_pool import until

COMPLETE, APP = "/v1/completions", "https://chat.example.com"
ASK = {"prompt": "Hi", "chunks": 3, "size": 1}
BODY = json.dumps(ASK).encode()


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RIGSERVE_STATE_DIR", str(tmp_path / "state"))


class TestWithKeys:
    @pytest.fixture
    def keys(self, tmp_path):
        return {role: add_key(tmp_path / "keys.yaml", {"name": role, "role": role}) for role in ("user", "monitor")}

    @pytest.fixture
    def router(self, tmp_path, keys):
        return {"key_file": str(tmp_path / "keys.yaml"), "allow_origin": [f"{APP.upper()}:443/"]}

    @pytest.fixture(autouse=True)
    def no_cards(self, monkeypatch):
        monkeypatch.setattr(
            "rigserve.serve_apps.router.queueing.sensors.Sensors.read", lambda self: asyncio.sleep(0, [])
        )

    @staticmethod
    @with_site()
    async def test_a_monitor_reads_and_cannot_generate_and_a_hash_is_no_key(site, router, keys):
        site.replica.handlers["metrics"] = lambda body: b""
        async with site.client(authorization=f"Bearer {keys['monitor']}") as client:
            for path in ("/metrics", "/status.json", "/status", "/v1/models"):
                assert (await client.get(path)).status_code == 200
            for method, path in [("POST", COMPLETE), ("POST", "/tokenize"), ("GET", "/v1/responses/resp_1")]:
                assert (await client.request(method, path, json=ASK)).status_code == 403
            stored = Path(router["key_file"]).read_text().split("sha256: ")[1][:64]
            for key, status in [(keys["user"], 200), (stored, 401)]:
                reply = await client.post(COMPLETE, json=ASK, headers={"authorization": f"Bearer {key}"})
                assert reply.status_code == status

    @staticmethod
    @with_site()
    async def test_only_an_allowed_origin_is_let_in_and_it_can_read_errors(site, router, keys):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key,content-type"}
        async with site.client() as client:
            preflight = await client.options(COMPLETE, headers={"origin": APP, **asked})
            assert preflight.status_code == 204
            assert preflight.headers["access-control-allow-headers"] == "x-api-key,content-type"
            refused = await client.post(COMPLETE, json=ASK, headers={"origin": APP})
            assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, APP)
            for origin in (f"{APP}.example.net", "null", APP.replace("https", "http")):
                other = await client.options(COMPLETE, headers={"origin": origin, **asked})
                assert (other.status_code, "access-control-allow-origin" in other.headers) == (401, False)

    @staticmethod
    @with_site()
    async def test_each_request_with_a_key_has_a_row_under_its_id(site, router, keys):
        async with site.client(**{"x-api-key": keys["user"], "x-request-id": "mine"}) as client:
            streamed = await client.post(COMPLETE, json=ASK | {"stream": True})
            unknown = await client.post(COMPLETE, json=ASK | {"model": "other"})
            keyless = await client.post(COMPLETE, json=ASK, headers={"x-api-key": "wrong"})
        ids = [reply.headers["x-request-id"] for reply in (streamed, unknown, keyless)]
        assert len({*ids, "mine"}) == 4
        await site.gateway.usage.flush()
        rows = {row["id"]: row for row in UsageRecord(usage_file(), 1, None).slowest(9)}
        summary = {id: [row[name] for name in ("status", "input_tokens", "output_tokens")] for id, row in rows.items()}
        assert summary == {ids[0]: [200, 2, 3], ids[1]: [404, 0, 0]}
        row = rows[ids[0]]
        assert (row["key"], row["model"], row["api"]) == ("user", "m", "completions")
        assert 0 <= row["queue_s"] <= row["first_token_s"] <= row["total_s"]


@with_site()
async def test_by_default_no_origin_is_allowed_and_nothing_is_stored(site):
    async with site.client(origin=APP) as client:
        replies = [await client.options(COMPLETE), await client.post(COMPLETE, json=ASK)]
        assert not [name for reply in replies for name in reply.headers if name.startswith("access-control")]
        assert (await client.get("/v1/responses/resp_1")).status_code == 404
        reply = await client.post("/v1/responses", json={"input": "More", "previous_response_id": "resp_1"})
        assert (reply.status_code, "not stored" in reply.text) == (400, True)


@with_site()
async def test_an_alias_reaches_the_model_under_its_own_name(site):
    names = []

    async def note_the_name(scope, receive, send):
        unread = [await receive()]
        names.append(json.loads(unread[0]["body"])["model"])
        await generate(scope, lambda: asyncio.sleep(0, unread.pop()) if unread else receive(), send)

    site.replica.app = note_the_name
    async with site.client() as client:
        for name, status in [("claude-opus-5", 200), ("Claude-x", 404), ("claude-" + "x" * 300, 404)]:
            assert (await client.post(COMPLETE, json=ASK | {"model": name})).status_code == status
        assert (await client.get("/v1/models/claude-opus-5")).json()["id"] == "m"
    assert names == ["m"]


@pytest.mark.parametrize(
    ("encoding", "body", "status"),
    [
        ("gzip", gzip.compress(BODY), 200),
        ("X-GZIP", gzip.compress(BODY[:9]) + gzip.compress(BODY[9:]), 200),
        ("zstd", zstd.compress(BODY[:9]) + zstd.compress(BODY[9:]), 200),
        ("identity", BODY, 200),
        ("gzip", BODY, 400),
        ("zstd", BODY, 400),
        ("zstd", zstd.compress(BODY)[:-2], 400),
        ("gzip", gzip.compress(b"") * 10**5 + gzip.compress(BODY), 400),
        ("zstd", zstd.compress(bytes(MAX_BODY_BYTES // 8)) * 9, 413),
        ("br", BODY, 415),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
@with_site()
async def test_a_compressed_body_is_read_or_refused(site, monkeypatch, encoding, body, status):
    monkeypatch.setattr(encodings, "MAX_EXPANDING_S", 3 if status == 413 else 0.05)
    async with site.client(**{"content-type": "application/json", "content-encoding": encoding}) as client:
        reply = await client.post(COMPLETE, content=body)
    assert (reply.status_code, site.gateway.bodies.held) == (status, 0)
    assert status != 200 or reply.text == "~~~"


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
class TestWithTls:
    @pytest.fixture
    def router(self, tmp_path):
        return write_certificate(tmp_path)

    @staticmethod
    @with_site(connections=3, headers_s=0.5)
    async def test_silent_and_plain_connections_cost_nobody_an_answer(site, router, new_loop):
        silent = [site.connect() for _ in range(5)]
        assert [await read(client) for client in silent[:2]] == [b""] * 2
        assert b"HTTP" not in await read(site.connect(post()))
        async with site.client("https", ssl.create_default_context(cafile=router["tls_cert"])) as client:
            for stream in (False, True):
                assert (await client.post(COMPLETE, json=ASK | {"stream": stream})).text == "~~~"
        await until(lambda: not site.server.open)

    @staticmethod
    @with_site()
    async def test_a_client_may_hang_up_at_any_point(site, router, new_loop, caplog):
        context = ssl.create_default_context(cafile=router["tls_cert"])
        for steps in range(40):
            _, writer = await asyncio.open_connection(*site.listener.getsockname(), ssl=context)
            writer.write(post() if steps % 4 > 1 else b"")
            writer.transport.abort() if steps % 2 else writer.close()
            for _ in range(steps):
                await asyncio.sleep(0)
                site.server._check()
        await until(lambda: not (site.server.open or site.running))
        assert "could not be checked" not in caplog.text

    @staticmethod
    @with_site(unread_s=0.15)
    async def test_a_client_that_never_reads_is_dropped(site, router, new_loop):
        context = ssl.create_default_context(cafile=router["tls_cert"])
        _, writer = await asyncio.open_connection(*site.listener.getsockname(), ssl=context, limit=1)
        writer.write(post(size=1 << 18))
        await until(lambda: site.answered(499))
        writer.transport.abort()
        assert site.running == 0


def test_a_renewed_certificate_is_taken_and_a_broken_one_is_not(tmp_path):
    certificate = Certificate(*write_certificate(tmp_path).values())
    first = certificate.context
    (tmp_path / "key.pem").write_text("half")
    certificate.reload()
    assert certificate.context is first
    write_certificate(tmp_path)
    certificate.reload()
    assert certificate.context is not first


def test_an_unusable_certificate_is_named(tmp_path):
    cert, key = write_certificate(tmp_path, "-passout", "pass:secret").values()
    for files, message in [((cert, key), "has a password"), ((key, cert), "not a PEM"), ((cert, "no"), "not exist")]:
        with pytest.raises(UserError, match=message):
            Certificate(*files)
