"""Changes a running router's settings under an open stream, over real sockets. vLLM's app and Serve are fakes."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from rigserve.common.errors import UserError
from rigserve.embedded import free_port
from rigserve.serve_apps.protocol.service import RoutedModel, RouterSettings
from rigserve.serve_apps.router.requests.keys import KEYS_VARIABLE
from rigserve.serve_apps.router.running import RunningRouter
from tests.serve_apps.router.fake_site import generate
from tests.serve_apps.router.queueing.test_pool import FakeDeployment, until

CHUNKS = 150


class Running(RunningRouter):
    def __init__(self):
        super().__init__()
        self.port, self.deployments = free_port(0), {}

    async def change(self, models=({"served_name": "m"},), **settings):
        handles = [self.deployments.setdefault(model["served_name"], FakeDeployment()) for model in models]
        routed = [(RoutedModel(**model), handle) for model, handle in zip(models, handles, strict=True)]
        await self.apply(RouterSettings(**{"port": self.port} | settings), routed)

    async def post(self, chunks=1, model="m", port=None, **headers):
        async with httpx.AsyncClient(trust_env=False, headers=headers) as client:
            body = {"model": model, "prompt": "Hi", "stream": True, "chunks": chunks, "size": 1}
            return await client.post(f"http://127.0.0.1:{port or self.port}/v1/completions", json=body)


@asynccontextmanager
async def under_a_stream():
    """Yield a router that has one request running and one waiting, and require that the first ends whole."""
    router = Running()
    await router.change()
    deployment = router.deployments["m"]
    deployment.pool = pool = router.gateway.pools["m"]
    (replica := await deployment.start("a")).app = generate
    stream = asyncio.create_task(router.post(CHUNKS))
    await until(lambda: replica.open_calls)
    router.waiting = asyncio.create_task(router.post())
    await until(lambda: pool.admission.waiting)
    yield router
    assert (await stream).text == "~" * CHUNKS
    await router.waiting
    router.require_health()
    await router.close()
    replica.close()


@pytest.fixture
def run(monkeypatch):
    monkeypatch.delenv(KEYS_VARIABLE, raising=False)
    return lambda test: asyncio.run(asyncio.wait_for(test(), 20))


def test_keys_aliases_limits_and_the_port_change_while_requests_run_and_wait(run, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("keys: [{name: a, key: a-long-enough-secret}]")
    key, port = {"x-api-key": "a-long-enough-secret"}, free_port(0)

    async def test():
        async with under_a_stream() as router:
            await router.change([{"served_name": "m", "aliases": ["n"]}], key_file=str(keys), max_queued=1, port=port)
            with pytest.raises(httpx.ConnectError):
                await router.post()
            assert (await router.post(port=port)).status_code == 401
            assert (router.gateway.pools["m"].admission.max_queued, (await router.waiting).text) == (1, "~")
            assert (await router.post(model="n", port=port, **key)).text == "~"

    run(test)


def test_a_power_limit_holds_a_request_until_it_is_taken_away(run):
    async def test():
        async with under_a_stream() as router:
            await router.change(power_limit_w=100, power_meter="echo 200")
            await until(lambda: router.gateway.pools["m"].admission.headroom == 0)
            await until(lambda: not router.deployments["m"].servers[0].open_calls)
            assert not router.waiting.done()
            await router.change()
            assert (await router.waiting).text == "~"

    run(test)


def test_a_model_that_is_taken_away_finishes_its_streams_and_takes_no_more(run):
    async def test():
        async with under_a_stream() as router:
            await router.change([{"served_name": "other"}])
            replies = await router.waiting, await router.post(), await router.post(model="other")
            assert [reply.status_code for reply in replies] == [503, 404, 503]

    run(test)


@pytest.mark.parametrize(
    "settings", [{"key_file": "/missing"}, {"host": "0.0.0.0"}, {"tls_cert": "/missing", "tls_key": "/missing"}]
)
def test_bad_settings_change_nothing(run, settings):
    async def test():
        async with under_a_stream() as router:
            with pytest.raises(UserError):
                await router.change(**settings, max_queued=1)
            assert ((await router.post()).text, router.gateway.settings.max_queued) == ("~", 256)

    run(test)
