"""Carries one generation request from the queue to its last chunk."""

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

_MAX_ATTEMPTS = 2
"""Retries are limited so that a request that kills its replica cannot go on to kill them all."""


class Exchange:
    def __init__(
        self, pool: Pool, metrics: RouterMetrics, key: Key, path: str, parsed: ParsedRequest, reply: Reply
    ) -> None:
        self.pool, self.metrics, self.path, self.parsed, self.reply = pool, metrics, path, parsed, reply
        self._decided, self._counted = asyncio.Event(), False
        self.request = QueuedRequest(
            key, Usage(parsed.prompt_bound), parsed.sequences, parsed.max_tokens, parsed.hashes, self._decided.set
        )

    async def run(self) -> bytes:
        """Stream the answer to the client, or return it if the request is not streamed.

        If the replica dies before the client has had a chunk, the request is queued again. Raises `APIError` on
        failure. Cancelling this call aborts the request.
        """
        try:
            for attempt in range(_MAX_ATTEMPTS):
                replica = await self._wait_for_turn()
                self.metrics.admitted(self.pool.model, self.request, attempt)
                try:
                    return await replica.unless_down(self._relay(replica))
                except LinkError:
                    self.pool.mark_suspect(replica)
                    if self.reply.last_chunk:
                        break
            raise APIError(503, "The replica stopped while it worked on this request.", retry_after_s=1)
        finally:
            admitted = bool(self.request.replica)
            if not self._counted:  # No replica counted its prompt, so its key pays nothing.
                self.request.usage = Usage()
            self.pool.admission.leave(self.request)
            if admitted:
                self.metrics.served(self.pool.model, self.request)

    async def _wait_for_turn(self) -> Replica:
        """Join the queue and return the replica that it assigns, or raise the error with which it refuses."""
        self._decided.clear()
        self.pool.admission.join(self.request)
        while True:
            if not self._decided.is_set():
                await first_of(self._decided.wait(), self._count_while_waiting())
            if self.request.error:
                raise self.request.error
            if self.request.replica and (replica := self.pool.replicas.get(self.request.replica.name)):
                return replica
            self._decided.clear()  # The chosen replica has gone since, so queue again.
            self.pool.admission.join(self.request)

    async def _count_while_waiting(self) -> None:
        """Have a replica count the prompt's tokens, and then wait for the queue's decision.

        The request then waits at its true size, and one that vLLM would reject fails now.
        """
        while not self._counted:
            if usage := await self.pool.count_tokens(self.path, self.parsed.body):
                self._update(usage)
            else:
                await asyncio.sleep(POLL_S)
        await self._decided.wait()

    def _update(self, usage: Usage) -> None:
        self._counted = True
        self.pool.admission.update(self.request, usage)

    async def _relay(self, replica: Replica) -> bytes:
        parts = []
        async with aclosing(link.call(replica.address, self.path, self.parsed.body)) as frames:
            async for frame in frames:
                replica.silent_s = 0
                self._update(frame.usage)
                if not self.parsed.stream:
                    parts.append(frame.data)
                elif frame.data:
                    if not self.reply.last_chunk:
                        self.metrics.first_token(self.pool.model, time.monotonic() - self.request.arrived_s)
                    await self.reply.chunk(frame.data)
        return b"".join(parts)
