"""One request that generates, from the queue to its last chunk."""

import asyncio
import time
from contextlib import aclosing

from rigserve.serve_apps.protocol import link
from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.link import LinkError, Usage
from rigserve.serve_apps.protocol.tasks import first_of
from rigserve.serve_apps.router.monitoring.router_metrics import RouterMetrics
from rigserve.serve_apps.router.queueing.capacity import QueuedRequest
from rigserve.serve_apps.router.queueing.pool import POLL_S, Pool, Replica
from rigserve.serve_apps.router.requests.keys import Key
from rigserve.serve_apps.router.requests.parsing import ParsedRequest
from rigserve.serve_apps.router.requests.reply import Reply

_TRIES = 2
"""A request that kills its replica must not go on to kill them all."""


class Exchange:
    def __init__(
        self, pool: Pool, figures: RouterMetrics, key: Key, path: str, ask: ParsedRequest, reply: Reply
    ) -> None:
        self.pool, self.figures, self.path, self.ask, self.reply = pool, figures, path, ask, reply
        self._decided, self._counted = asyncio.Event(), False
        self.ticket = QueuedRequest(
            key, Usage(ask.prompt_bound), ask.sequences, ask.max_tokens, ask.marks, self._decided.set
        )

    async def run(self) -> bytes:
        """Streams the answer, or else returns it. Raises `APIError`. Cancelling it aborts the work."""
        try:
            for attempt in range(_TRIES):
                replica = await self._wait_for_turn()
                self.figures.admitted(self.pool.model, self.ticket, attempt)
                try:
                    return await replica.unless_down(self._relay(replica))
                except LinkError:
                    self.pool.suspect(replica)
                    if self.reply.last_chunk:
                        break
            raise APIError(503, "The replica stopped while it worked on this request.", retry_after_s=1)
        finally:
            if self.ticket.room:
                if not self._counted:  # vLLM refused it, so it pays nothing.
                    self.pool.admission.update(self.ticket, Usage())
                self.figures.served(self.pool.model, self.ticket)
            self.pool.admission.leave(self.ticket)

    async def _wait_for_turn(self) -> Replica:
        self._decided.clear()
        self.pool.admission.join(self.ticket)
        while True:
            if not self._decided.is_set():
                await first_of(self._decided.wait(), self._count())
            if self.ticket.refusal:
                raise self.ticket.refusal
            if self.ticket.room and (replica := self.pool.replicas.get(self.ticket.room.name)):
                return replica
            self._decided.clear()  # Its replica went in the moment since it was chosen.
            self.pool.admission.join(self.ticket)

    async def _count(self) -> None:
        """A request that has to wait does so at its true size, and one that vLLM would refuse is told now."""
        while not self._counted:
            if usage := await self.pool.count(self.path, self.ask.body):
                self._update(usage)
            else:
                await asyncio.sleep(POLL_S)
        await self._decided.wait()

    def _update(self, usage: Usage) -> None:
        self._counted = True
        self.pool.admission.update(self.ticket, usage)

    async def _relay(self, replica: Replica) -> bytes:
        parts = []
        async with aclosing(link.call(replica.address, self.path, self.ask.body)) as frames:
            async for frame in frames:
                self._update(frame.usage)
                if not self.ask.stream:
                    parts.append(frame.data)
                elif frame.data:
                    if not self.reply.last_chunk:
                        self.figures.first_token(self.pool.model, time.monotonic() - self.ticket.arrived_s)
                    await self.reply.chunk(frame.data)
        return b"".join(parts)
