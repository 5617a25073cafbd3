"""One model's replicas as the router sees them. Serve says which exist, and each says how it is."""

import asyncio
import json
import logging
from collections.abc import Coroutine
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from rigserve.serve_apps.protocol import link
from rigserve.serve_apps.protocol.errors import APIError, unavailable
from rigserve.serve_apps.protocol.link import Address, LinkError, ReplicaReport, Usage
from rigserve.serve_apps.protocol.tasks import first_of
from rigserve.serve_apps.router.queueing.admission import Admission
from rigserve.serve_apps.router.queueing.capacity import ReplicaCapacity

POLL_S = 0.5
SILENT_S = 30
"""A replica that answers nothing for this long counts as dead. Its host may have lost power."""

_DISCOVER_S = 1
_ANSWER_S = 5
_TOKENISING_CALLS = 2
_TOKENISE_S = 120
_log = logging.getLogger("ray.serve")

Result = TypeVar("Result")


@dataclass(eq=False)
class Replica:
    address: Address
    report: ReplicaReport
    room: ReplicaCapacity
    down: asyncio.Event = field(default_factory=asyncio.Event)
    suspect: bool = False
    """A call to it has broken since its last report."""

    @property
    def ready(self) -> bool:
        return not (self.suspect or self.down.is_set() or self.report.draining)

    async def unless_down(self, work: Coroutine[Any, Any, Result]) -> Result:
        """A frozen replica keeps its connections open, so only its reports can end a call."""

        async def fail() -> None:
            await self.down.wait()
            raise LinkError(f"replica {self.address.replica} cannot generate")

        result: Result = await first_of(work, fail())
        return result


class Pool:
    def __init__(self, model: str, handle: Any, admission: Admission) -> None:
        self.model, self.handle, self.admission = model, handle, admission
        self.replicas: dict[str, Replica] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._tokenisers = asyncio.Semaphore(_TOKENISING_CALLS)
        self._side_calls, self._closed = 0, False

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.ready and not self._closed]

    async def watch(self) -> None:
        while True:
            # Until there has been a replica, a broadcast waits for one, and outlives its time-out.
            if not self.handle.is_initialized or self.handle.running_replicas_populated():
                with suppress(TimeoutError, RayError, RayServeException):
                    replies = self.handle.broadcast("address")
                    for address in await replies.results_async(timeout_s=_ANSWER_S, return_exceptions=True):
                        # During an update, the deployment may still have replicas of another model.
                        if isinstance(address, Address) and address.model == self.model:
                            self._adopt(address)
            await asyncio.sleep(_DISCOVER_S)

    def _adopt(self, address: Address) -> None:
        if address.replica not in self._followers:
            self._followers[address.replica] = asyncio.create_task(self._follow(address))

    async def _follow(self, address: Address) -> None:
        name = address.replica
        try:
            while True:
                # The queue is here, and Serve's autoscaler hears only from replicas.
                share = json.dumps(self.admission.demand / max(len(self.ready), 1)).encode()
                async with asyncio.timeout(SILENT_S):
                    report = ReplicaReport(*json.loads(await link.fetch(address, link.REPORT, share)))
                self._heard(address, report)
                await asyncio.sleep(POLL_S)
        except (LinkError, TimeoutError) as error:
            _log.info("Replica %s has gone: %r", name, error)
        finally:
            del self._followers[name]
            if replica := self.replicas.pop(name, None):
                replica.down.set()
            self._refresh()

    def _heard(self, address: Address, report: ReplicaReport) -> None:
        if address.replica not in self.replicas:
            room = ReplicaCapacity(address.replica, report.max_seqs, report.pool_tokens)
            self.replicas[address.replica] = Replica(address, report, room)
        replica = self.replicas[address.replica]
        replica.report, replica.room.kv_use, replica.suspect = report, report.kv_use, False
        if report.can_generate:
            replica.down.clear()
        else:
            replica.down.set()
        self._refresh()

    def _refresh(self) -> None:
        self.admission.rooms = [replica.room for replica in self.ready]
        self.admission.tick()

    def close(self) -> None:
        """Turn away those who wait. The next router knows nothing of what this one would go on to admit."""
        self._closed = True
        self._refresh()

    def suspect(self, replica: Replica) -> None:
        replica.suspect = True
        self._refresh()

    async def count(self, path: str, body: bytes) -> Usage | None:
        """Have a replica check and tokenise a request without running it. None if no replica could."""

        async def rehearse(replica: Replica) -> Usage | None:
            async with aclosing(link.call(replica.address, path, body, link.Kind.REHEARSAL)) as frames:
                async for frame in frames:
                    return frame.usage
            return None

        async with self._tokenisers:
            with suppress(LinkError, TimeoutError):
                async with asyncio.timeout(_TOKENISE_S):
                    replica = self._least_loaded()
                    return await replica.unless_down(rehearse(replica))
        return None

    async def side_call(self, path: str, body: bytes) -> bytes:
        """For the routes that need a tokenizer and no sequence."""
        if self._side_calls >= self.admission.max_queued + _TOKENISING_CALLS:
            raise APIError(429, "Too many requests are waiting for the tokenizer.", retry_after_s=1)
        self._side_calls += 1
        try:
            async with asyncio.timeout(_TOKENISE_S), self._tokenisers:
                replica = self._least_loaded()
                return await replica.unless_down(link.fetch(replica.address, path, body))
        except (LinkError, TimeoutError):
            raise unavailable() from None
        finally:
            self._side_calls -= 1

    async def provenance(self) -> dict[str, Any]:
        """One replica's. All have the same layout."""
        try:
            async with asyncio.timeout(_ANSWER_S):
                described = json.loads(await link.fetch(self._least_loaded().address, link.PROVENANCE))
        except (LinkError, TimeoutError):
            raise unavailable() from None
        return {"replicas": len(self.ready), **described}

    def _least_loaded(self) -> Replica:
        if not self.ready:
            raise unavailable()
        return min(self.ready, key=lambda replica: replica.room.sequences)

    async def scrape(self) -> dict[str, str]:
        """Each replica's Prometheus page, by its name. One that does not answer is left out."""
        pages = {}

        async def read(name: str, replica: Replica) -> None:
            with suppress(LinkError, TimeoutError):
                async with asyncio.timeout(_ANSWER_S):
                    pages[name] = (await link.fetch(replica.address, link.METRICS)).decode()

        await asyncio.gather(*(read(*entry) for entry in self.replicas.items()))
        return pages
