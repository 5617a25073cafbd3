"""Run two replicas of two stages under load, with faults that overlap.

`RIGSERVE_SOAK_S` sets the length and `RIGSERVE_SOAK_SEED` the seed. The seed fixes each client's requests and each
fault's choices, but not how they interleave. Only processes that this test has started get a signal.
"""

import asyncio
import io
import os
import random
import re
import signal
import time
from collections import Counter
from contextlib import aclosing, suppress

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray.util import placement_group_table
from rich.console import Console

from rigserve.checkpoint.sample.model import write_sample
from rigserve.cluster.runtime.local import on_loopback
from rigserve.cluster.state.kept import read_kept
from rigserve.cluster.state.progress import read_progress
from rigserve.cluster.state.replicas import read_records
from rigserve.embedded import free_port, serving
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.plan import Layout, Stage
from rigserve.serve_apps.protocol.service import Service
from tests.operate.soak_clients import MODEL, Clients
from tests.servers import ENGINE_CORE, running

SOAK_S = float(os.environ.get("RIGSERVE_SOAK_S", 1200))
SEED = os.environ.get("RIGSERVE_SOAK_SEED", "0")
CLIENTS, BURST, MAX_SEQS, MAX_QUEUED = 8, 16, 4, 12
RETURN_S, SETTLE_S = 600, 240
RANK, HEAD = "ray::Rank", "/gcs_server |ray::ServeController"
KINDS = (RANK, ENGINE_CORE, "ray::Keeper", "ServeReplica:rigserve:Engine", "ServeReplica:rigserve:Router")

pytestmark = [pytest.mark.engine, pytest.mark.alone, pytest.mark.long, pytest.mark.timeout(SOAK_S + 1800)]


class Soak:
    def __init__(self, clients):
        self.clients, self.faults, self.began_s = clients, Counter(), time.monotonic()
        self.seen, self.replicas, self.killed_s, self.streamed_through = set(), set(), 0.0, 0

    @property
    def over(self):
        return time.monotonic() - self.began_s > SOAK_S

    def note(self, text):
        print(f"[{time.monotonic() - self.began_s:4.0f} s] {text}; so far {dict(self.clients.outcomes)}", flush=True)

    def processes(self, pattern):
        """Return the live processes that match, among all that have ever been this test's descendants."""
        self.seen = set(running(self.seen | set(psutil.Process().children(recursive=True))))
        found = []
        for process in sorted(self.seen, key=lambda each: each.pid):
            with suppress(psutil.Error):
                found += [process] * bool(re.search(pattern, " ".join(process.cmdline())))
        return found

    def census(self):
        return [len(self.processes(kind)) for kind in KINDS]

    async def status(self):
        (model,) = (await self.clients.http.get("/status.json")).raise_for_status().json()["models"]
        self.replicas |= {each["name"] for each in model["replicas"]}
        return model

    async def ready(self):
        return sum(each["state"] == "ready" for each in (await self.status())["replicas"])

    async def whole(self):
        return await self.ready() == 2 and len(self.processes(RANK)) == 4

    async def rest(self, seconds):
        """Sleep, but not beyond the soak's end, and say whether the soak goes on."""
        await asyncio.sleep(min(seconds, self.began_s + SOAK_S + 0.1 - time.monotonic()))
        return not self.over

    async def load(self, rng):
        while not self.over:
            await asyncio.sleep(rng.uniform(0, 0.5) if await self.clients.ask(rng) == 200 else 2)

    async def repeat(self, kind, fault, rng, least_s, most_s):
        while await self.rest(rng.uniform(least_s, most_s)):
            self.faults[kind] += 1
            await fault(rng)

    async def burst(self, rng):
        await asyncio.gather(*(self.clients.ask(random.Random(rng.random())) for _ in range(BURST)))

    async def kill_ranks(self, rng):
        """Kill a rank, and often a second one, which may be the other replica's or one that is loading."""
        self.kill_rank(rng)
        if rng.random() < 0.5 and await self.rest(rng.choice((0, 10, 60))):
            self.kill_rank(rng)
        await until(self.whole, RETURN_S, "both replicas to come back")
        self.note("both replicas serve")
        # This is what `rigserve resume` does. Without it, the growing pause would take up most of the soak.
        if self.faults["rounds of kills"] % 3 == 0:
            await asyncio.to_thread(lambda: [crash.forget() for crash in read_records()[1]])

    def kill_rank(self, rng):
        place = rng.random()
        if ranks := self.processes(RANK):
            with suppress(psutil.NoSuchProcess):
                ranks[int(place * len(ranks))].kill()
                self.faults["killed ranks"] += 1
                self.killed_s = time.monotonic()
                self.note("killed a rank")

    async def pause_head(self, rng):
        """Stop Ray's store and Serve's controller, scrape the metrics meanwhile, and require that tokens still flow."""
        seconds, ready, began_s = rng.uniform(15, 45), await self.ready(), time.monotonic()
        head = self.processes(HEAD)
        assert len(head) == 2
        self.note(f"pausing the head for {seconds:.0f} s")
        try:
            for process in head:
                process.suspend()
            scrape = asyncio.create_task(self.clients.http.get("/metrics"))
            await asyncio.sleep(seconds)
            silent_s = time.monotonic() - self.clients.last_token_s
        finally:
            for process in head:
                process.resume()
        (await scrape).raise_for_status()
        if ready and self.killed_s < began_s - 5 and not self.over:
            self.streamed_through += 1
            if silent_s > 10:
                self.clients.wrong.append(f"no token came in the last {silent_s:.0f} s of a paused head")

    async def run(self):
        faults = {
            "rounds of kills": (self.kill_ranks, 20, 60),
            "paused heads": (self.pause_head, 15, 75),
            "dropped connections": (self.clients.drop, 1, 8),
            "clients that never read": (self.clients.never_read, 20, 70),
            "clients that never send": (self.clients.never_send, 5, 25),
            "bursts": (self.burst, 20, 70),
        }
        async with asyncio.TaskGroup() as tasks:
            for number in range(CLIENTS):
                tasks.create_task(self.load(random.Random(f"{SEED} {number}")))
            for kind, (fault, *gap_s) in faults.items():
                tasks.create_task(self.repeat(kind, fault, random.Random(f"{SEED} {kind}"), *gap_s))

    async def held(self, census):
        """Return whatever is held beyond the needs of two idle replicas."""
        status, (holders, _) = await self.status(), read_records()
        groups = {group for group, entry in placement_group_table().items() if entry["state"] != "REMOVED"}
        groups ^= {record.group for record in read_kept()}
        found = {
            "queue places": status["queued"] + sum(each["sequences"] for each in status["replicas"]),
            "requests in engines": sum(each["in_engine"] for each in status["replicas"]),
            "silent connections": self.clients.still_open(),
            "placement groups": groups ^ {record.group for record in holders if record.serving},
            "starts": [each for each in read_progress().values() if not each.failure],
            "processes": self.census() != census and self.census(),
            "orphans": set(self.processes("")) - set(psutil.Process().children(recursive=True)),
        }
        return {kind: each for kind, each in found.items() if each}

    async def require_both_to_serve(self):
        async def generated():
            return [each["tokens"]["generated"] for each in (await self.status())["replicas"]]

        before, rng = await generated(), random.Random(SEED)
        asked = [self.clients.ask(random.Random(rng.random())) for _ in range(2 * MAX_SEQS)]
        assert set(await asyncio.gather(*asked)) == {200}
        assert [now > then for now, then in zip(await generated(), before, strict=True)] == [True, True]

    async def statuses_sent(self):
        families = text_string_to_metric_families((await self.clients.http.get("/metrics")).text)
        samples = (sample for family in families for sample in family.samples)
        return {int(sample.labels["status"]) for sample in samples if sample.name == "rigserve_requests_total"}

    def counts(self):
        outcomes = self.clients.outcomes
        errors = {status: count for status, count in outcomes.items() if status != 200}
        return (
            f"Soak of {SOAK_S:g} s, seed {SEED}: {outcomes.total()} requests, {outcomes[200]} answered\n"
            f"Errors by status: {errors}\nFaults: {dict(self.faults)}\nRestarts: {len(self.replicas) - 2}\n"
            f"Pauses of the head with no kill, in which tokens had to flow: {self.streamed_through}"
        )


async def until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not await condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        await asyncio.sleep(2)


async def soak_and_check(url, capsys):
    async with aclosing(Clients(url)) as clients:
        soak = Soak(clients)
        await until(soak.whole, 60, "both replicas")
        census, router = soak.census(), soak.processes(KINDS[-1])

        async def settled():
            return not await soak.held(census)

        try:
            await soak.run()
            await until(soak.whole, RETURN_S, "both replicas")
            with suppress(AssertionError):
                await until(settled, SETTLE_S, "everything to be freed")
            assert await soak.held(census) == {}
            await soak.require_both_to_serve()
        finally:
            with capsys.disabled():
                print(f"\n{soak.counts()}", *clients.wrong[:20], sep="\n")
        assert not clients.wrong
        assert soak.processes(KINDS[-1]) == router
        assert not {status for status in await soak.statuses_sent() if status >= 500} - {503}
        assert 0 < len(soak.replicas) - 2 <= soak.faults["killed ranks"], "only a killed rank may cost a replica"


@pytest.fixture
def own_signals():
    """Restore the handlers that `serving` replaces."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_every_request_ends_clearly_under_overlapping_faults_and_nothing_stays_held(tmp_path, capsys, own_signals):
    write_sample(model := tmp_path / "model", layers=2, real_attention=False, seed=0)
    service = Service(
        served_name=MODEL,
        model=str(model),
        layout=Layout(tp=1, stages=[Stage(gpu="cpu", layers=1)] * 2, context=2048, max_seqs=MAX_SEQS),
        replicas={"min": 2, "max": 2},
        router={"max_queued": MAX_QUEUED, "queue_timeout_s": 120, "restart_wait_s": 120},
    )
    console = Console(file=(output := io.StringIO()))
    try:
        with serving(service, on_loopback(logical_host("desk", 4), True), free_port(0), console) as url:
            asyncio.run(soak_and_check(url, capsys))
            serve.shutdown()
    finally:
        print(output.getvalue())
    assert re.search(
        r"lost replica \w+, while serving.*starting the engine.*replica \w+ is ready", output.getvalue(), re.S
    )
