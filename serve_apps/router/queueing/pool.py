"""Tracks one model's replicas for the router. Serve says which exist, and each reports its state over the link."""

import asyncio
import json
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from rigserve.serve_apps.protocol import link
from rigserve.serve_apps.protocol.errors import APIError, unavailable
from rigserve.serve_apps.protocol.link import Address, LinkError, LinkRefused, ReplicaReport, Usage
from rigserve.serve_apps.protocol.service import RoutedModel
from rigserve.serve_apps.protocol.tasks import first_of
from rigserve.serve_apps.router.queueing.admission import Admission
from rigserve.serve_apps.router.queueing.capacity import QueuedRequest, ReplicaCapacity

POLL_S = 0.5
SILENT_S = 30
"""A replica that sends neither a report nor a token for this long counts as dead. Its host may have lost power."""

_POLLS_IN_SILENCE = 3
"""A poll that hangs is given up early, so that the silence spans at least this many."""
_REFUSALS = 2
_DISCOVER_S = 1
_ANSWER_S = 5
_TOKENIZER_SLOTS = 2
_TOKENIZE_S = 120
_RECENT_REQUESTS = 20
_log = logging.getLogger("ray.serve")

Result = TypeVar("Result")


@dataclass(eq=False)
class Replica:
    address: Address
    report: ReplicaReport
    capacity: ReplicaCapacity
    down: asyncio.Event = field(default_factory=asyncio.Event)
    """This is set while the replica cannot generate, and once it has gone."""
    silent_s: float = 0
    """Polls have failed for this long since its last report or token."""
    recent: deque[QueuedRequest] = field(default_factory=lambda: deque(maxlen=_RECENT_REQUESTS))
    """These requests have ended here most recently."""

    @property
    def ready(self) -> bool:
        return not (self.down.is_set() or self.report.draining)

    async def unless_down(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Await `work`, but raise `LinkError` as soon as the replica goes down.

        A frozen replica keeps its connections open, so the call would not fail by itself.
        """

        async def fail() -> None:
            await self.down.wait()
            raise LinkError(f"replica {self.address.replica} cannot generate")

        result: Result = await first_of(work, fail())
        return result


class Pool:
    """Keeps the queue's list of replicas current, and makes the calls that need no place in the queue."""

    def __init__(self, settings: RoutedModel, handle: Any, admission: Admission) -> None:
        self.settings, self.model, self.handle, self.admission = settings, settings.served_name, handle, admission
        self.last_report: ReplicaReport | None = None
        self.replicas: dict[str, Replica] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._listed: dict[str, Address] = {}
        """Serve named these replicas in its last answer."""
        self._tokenizer_slots = asyncio.Semaphore(_TOKENIZER_SLOTS)
        self._tokenizer_calls, self._closed = 0, False

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.ready and not self._closed]

    async def watch(self) -> None:
        """Ask Serve for the replicas' addresses every second and follow each new one, until `close`."""
        while not self._closed:
            try:
                await self._discover()
            except Exception as error:  # Ray's head may be paused, which says nothing about the replicas.
                _log.debug("Serve did not list the replicas of %s: %r", self.model, error)
            self._refresh()  # With no replica to poll, nothing else would end the requests' wait.
            await asyncio.sleep(_DISCOVER_S)

    async def _discover(self) -> None:
        # Until there has been a replica, a broadcast waits for one, and outlives its time-out.
        if self.handle.is_initialized and not self.handle.running_replicas_populated():
            return
        replies = await self.handle.broadcast("address").results_async(timeout_s=_ANSWER_S, return_exceptions=True)
        # During an update, the deployment may still have replicas of another model.
        addresses = [each for each in replies if isinstance(each, Address) and each.model == self.model]
        self._listed = {address.replica: address for address in addresses}
        for address in addresses:
            if address.replica not in self._followers:
                self._followers[address.replica] = asyncio.create_task(self._follow(address))

    async def _follow(self, address: Address) -> None:
        """Poll one replica for reports, until it has been dropped and Serve no longer lists it.

        A dropped replica that answers again thus comes back even while Serve does not answer.
        """
        name, refusals, patience_s = address.replica, 0, SILENT_S / _POLLS_IN_SILENCE
        try:
            while name in self.replicas or (name in self._listed and not self._closed):
                address, started_s = self._listed.get(name, address), time.monotonic()
                try:
                    async with asyncio.timeout(patience_s):
                        self._on_report(address, await self._poll(address))
                    refusals = 0
                except Exception as error:
                    refusals = refusals + 1 if isinstance(error, LinkRefused) else 0
                    # If the router itself was paused, that time is not the replica's silence.
                    self._on_failed_poll(name, error, min(time.monotonic() - started_s, patience_s) + POLL_S, refusals)
                await asyncio.sleep(POLL_S)
        finally:
            del self._followers[name]

    async def _poll(self, address: Address) -> ReplicaReport:
        # Serve's autoscaler hears only from replicas, so each is told its share of the router's queue.
        share = json.dumps(self.admission.demand / max(len(self.ready), 1)).encode()
        return ReplicaReport.from_json(await link.fetch(address, link.REPORT, share))

    def _on_failed_poll(self, name: str, error: Exception, lost_s: float, refusals: int) -> None:
        """Drop the replica if it has been silent for too long, or if its port is closed and it has no request left.

        A firewall can refuse connections too. If the process has died, its requests' own connections break at once.
        """
        if not (replica := self.replicas.get(name)):
            return
        replica.silent_s += lost_s
        if replica.silent_s >= SILENT_S or (refusals >= _REFUSALS and not replica.capacity.running):
            _log.info("Replica %s has gone: %r", name, error)
            self.replicas.pop(name).down.set()
        elif not replica.capacity.suspect:
            _log.info("Replica %s missed a report: %r", name, error)
        self.mark_suspect(replica)

    def _on_report(self, address: Address, report: ReplicaReport) -> None:
        if address.replica not in self.replicas:
            capacity = ReplicaCapacity(
                address.replica, report.max_seqs, report.pool_tokens, block_tokens=report.block_tokens
            )
            self.replicas[address.replica] = Replica(address, report, capacity)
        replica = self.replicas[address.replica]
        replica.report, replica.silent_s, self.last_report = report, 0, report
        replica.capacity.kv_use, replica.capacity.suspect = report.kv_use, False
        if report.can_generate:
            replica.down.clear()
        else:
            replica.down.set()
        self._refresh()

    def _refresh(self) -> None:
        self.admission.replicas = [replica.capacity for replica in self.ready]
        self.admission.tick()

    def close(self) -> None:
        """Refuse waiting and new requests, because the model is no longer served or another router takes over."""
        self._closed, self.admission.restart_wait_s = True, 0
        self._refresh()

    def mark_suspect(self, replica: Replica) -> None:
        """Send the replica no requests until its next report. Waiting requests keep their places."""
        replica.capacity.suspect = True
        self._refresh()

    async def count_tokens(self, path: str, body: bytes) -> Usage | None:
        """Have a replica validate and tokenise a request without running it. Return None if none could try.

        Raises `APIError` if vLLM rejects the request, and `LinkError` if the replica is lost meanwhile.
        """

        async def dry_run(replica: Replica) -> Usage | None:
            async with aclosing(link.call(replica.address, path, body, link.Kind.DRY_RUN)) as frames:
                async for frame in frames:
                    return frame.usage
            return None

        async with self._tokenizer_slots:
            if not self.ready or (replica := self._least_loaded()).capacity.suspect:
                return None
            try:
                async with asyncio.timeout(_TOKENIZE_S):
                    return await replica.unless_down(dry_run(replica))
            except (LinkRefused, TimeoutError):
                return None
            except LinkError:
                self.mark_suspect(replica)
                raise

    async def call_tokenizer(self, path: str, body: bytes) -> bytes:
        """Forward a request that needs only the tokenizer, such as `/tokenize`, without queueing it for a sequence."""
        if self._tokenizer_calls >= self.admission.max_queued + _TOKENIZER_SLOTS:
            raise APIError(429, "Too many requests are waiting for the tokenizer.", retry_after_s=1)
        self._tokenizer_calls += 1
        try:
            async with asyncio.timeout(self.admission.timeout_s):
                while self.admission.expects_replica and all(each.capacity.suspect for each in self.ready):
                    await asyncio.sleep(POLL_S)
            async with asyncio.timeout(_TOKENIZE_S), self._tokenizer_slots:
                replica = self._least_loaded()
                return await replica.unless_down(link.fetch(replica.address, path, body))
        except (LinkError, TimeoutError):
            raise unavailable() from None
        finally:
            self._tokenizer_calls -= 1

    async def provenance(self) -> dict[str, Any]:
        """Return the layout and versions of any ready replica, which all share, and the number of ready replicas."""
        try:
            async with asyncio.timeout(_ANSWER_S):
                described = json.loads(await link.fetch(self._least_loaded().address, link.PROVENANCE))
        except (LinkError, TimeoutError):
            raise unavailable() from None
        return {"replicas": len(self.ready), **described}

    def _least_loaded(self) -> Replica:
        if not self.ready:
            raise unavailable()
        return min(self.ready, key=lambda replica: (replica.capacity.suspect, replica.capacity.sequences))

    async def scrape(
        self, path: str = link.METRICS, body: Callable[[Replica], bytes] = lambda _: b""
    ) -> dict[str, str]:
        """Return each replica's answer by its name. A replica that does not answer is left out."""
        pages = {}

        async def read(name: str, replica: Replica) -> None:
            with suppress(LinkError, TimeoutError):
                async with asyncio.timeout(_ANSWER_S):
                    pages[name] = (await link.fetch(replica.address, path, body(replica))).decode()

        await asyncio.gather(*(read(*entry) for entry in self.replicas.items()))
        return pages
