"""Carries one generation request from the queue to its last chunk, and to another replica if its own is lost."""

import asyncio
import logging
import time
from contextlib import aclosing

from rigserve.serve_apps.protocol import link
from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.link import Kind, LinkError, LinkRefused, Usage
from rigserve.serve_apps.protocol.tasks import first_of
from rigserve.serve_apps.router.intake import Prepared
from rigserve.serve_apps.router.monitoring.router_metrics import RouterMetrics
from rigserve.serve_apps.router.queueing.capacity import QueuedRequest
from rigserve.serve_apps.router.queueing.pool import POLL_S, Replica
from rigserve.serve_apps.router.records.usage import UsageRow
from rigserve.serve_apps.router.requests.keys import Key
from rigserve.serve_apps.router.requests.reply import Reply
from rigserve.serve_apps.router.splice import Splice, StreamDiffers

_MAX_CRASHES = 2
"""A request that was running in this many crashes may have caused them, and must not go on to kill every replica."""
_MAX_ATTEMPTS = 16
"""This also counts the calls that did not run, and those whose replica was replaced on purpose."""
_NO_ROOM = "max_tokens must be at least 1, got 0"
_log = logging.getLogger("ray.serve")


def _replica_stopped() -> APIError:
    return APIError(503, "The replica stopped while it worked on this request.", retry_after_s=1)


class Exchange:
    def __init__(
        self, prepared: Prepared, metrics: RouterMetrics, key: Key, path: str, reply: Reply, request_id: str
    ) -> None:
        self.pool, self.parsed, _, self._rewriter = prepared
        self.metrics, self.path, self.reply = metrics, path, reply
        self._decided, parsed = asyncio.Event(), prepared.parsed
        self.request = QueuedRequest(
            key, Usage(parsed.prompt_bound), parsed.sequences, parsed.max_tokens, parsed.hashes, self._decided.set
        )
        self.request.id = request_id
        self._crashes, self._journal, self._splice = 0, bytearray(), Splice()
        self._decoding = False
        """The queue knows that the request's present replica has made a token."""

    async def run(self) -> bytes:
        """Stream the answer to the client, or return it if the request is not streamed.

        Raises `APIError` on failure. Cancelling this call aborts the request.
        """
        try:
            rest = await self._relay_from_any_replica()
            if not self.parsed.stream:
                return await self._rewriter.whole(rest) if self._rewriter else rest
            await self._send(rest)
            self._splice.finish()
            return b""
        except StreamDiffers:
            _log.warning("%s was not continued: the next replica wrote other events for its tokens", self.request.id)
            raise _replica_stopped() from None
        except APIError as error:
            if self.request.catching_up:
                _log.warning("%s was not continued: its next attempt got status %d", self.request.id, error.status)
                raise _replica_stopped() from None
            # vLLM says this of a prompt that fills the context exactly, and so leaves no token for the answer.
            if _NO_ROOM in error.message and self.parsed.max_tokens != 0 and (report := self.pool.last_report):
                raise APIError(400, f"This model's maximum context length is {report.context} tokens.") from None
            raise
        finally:
            admitted = self.request.replica or self.request.admitted_s
            if not self.request.counted:  # No replica counted its prompt, so its key pays nothing.
                self.request.usage = Usage()
            self.pool.admission.leave(self.request)
            if admitted:
                self.metrics.served(self.pool.model, self.request)

    async def _relay_from_any_replica(self) -> bytes:
        """Queue the request again whenever its replica is lost. A stream then goes on from its journal."""
        for attempt in range(_MAX_ATTEMPTS):
            replica = await self._wait_for_turn()
            if not self.reply.last_chunk:
                self.request.admitted_s = time.monotonic()
            self.metrics.admitted(self.pool.model, self.request, attempt)
            try:
                return await replica.unless_down(self._relay(replica))
            except LinkError as error:
                self.pool.mark_suspect(replica)
                self._decoding = False
                if self.reply.last_chunk and not self._journal:
                    break
                replaced = replica.report.draining and replica.report.can_generate
                if not (replaced or isinstance(error, LinkRefused)):
                    self._count_crash()
                self.request.catching_up = bool(self._journal)
                self._splice.begin_again()
        raise _replica_stopped()

    def _count_crash(self) -> None:
        self._crashes += 1
        if self._crashes >= _MAX_CRASHES:
            raise _replica_stopped()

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
        while not self.request.counted:
            try:
                if usage := await self.pool.count_tokens(self.path, self.parsed.body):
                    self._update(usage)
                    break
            except LinkError:
                self._count_crash()
            await asyncio.sleep(POLL_S)
        await self._decided.wait()

    def _update(self, usage: Usage) -> None:
        request, known = self.request, self.request.usage
        same_prompt = usage.prompt == known.prompt and usage.spans is known.spans
        if self._decoding and same_prompt and usage.generated > known.generated:  # Nearly every chunk ends here.
            request.last_token_s = time.monotonic()
            self.pool.admission.count_decoded(request, usage)
            return
        request.catching_up &= usage.generated <= request.usage.generated
        if request.catching_up:
            usage = request.usage._replace(spans=usage.spans)
        elif not usage.generated:  # An attempt without a journal starts again.
            request.first_token_s = request.last_token_s = request.first_tokens = 0
        elif usage.generated > request.usage.generated:
            request.last_token_s = time.monotonic()
            if not request.first_token_s:
                request.first_token_s, request.first_tokens = request.last_token_s, usage.generated
        request.counted = True
        self.pool.admission.update(request, usage)
        self._decoding = bool(usage.generated) and not request.catching_up

    async def _relay(self, replica: Replica) -> bytes:
        """Pass a stream's events on, and return its last ones, or else the whole of an unstreamed answer.

        This is cancelled when the replica goes down, so it leaves the last events, which may wait for the store.
        """
        kind, kept = Kind.STREAM if self.parsed.stream and self.parsed.sequences == 1 else Kind.CALL, []
        call = link.call(replica.address, self.path, self.parsed.body, kind, self.request.id, bytes(self._journal))
        passed_on = Kind.BODY if self.parsed.stream else None
        async with aclosing(call) as frames:
            async for frame in frames:
                replica.silent_s = 0
                self._journal += frame.journal
                try:
                    if frame.kind == passed_on:
                        await self._send(frame.data)
                    else:
                        kept.append(frame.data)
                finally:  # The accounts come second, so that the chunk does not wait for them.
                    self._update(frame.usage)
        if self.request.interrupted_s is None:
            replica.recent.append(self.request)
        return b"".join(kept)

    async def _send(self, events: bytes) -> None:
        if events and self._journal:
            events = self._splice.for_client(events)
        if events:
            if not self.reply.last_chunk:
                self.metrics.first_token(self.pool.model, time.monotonic() - self.request.arrived_s)
            await self.reply.chunk(await self._rewriter.events(events) if self._rewriter else events)

    def measured(self, row: UsageRow) -> UsageRow:
        """Add the request's tokens and times to its row, once it has ended."""
        request = self.request
        queue_s = (request.admitted_s or time.monotonic()) - request.arrived_s if request.arrived_s else None
        if not request.admitted_s or (row.status == 400 and not request.usage.generated):
            return row._replace(queue_s=queue_s)
        return row._replace(
            input_tokens=request.usage.prompt,
            cached_tokens=request.usage.cached,
            output_tokens=request.usage.generated,
            queue_s=queue_s,
            first_token_s=request.first_token_s - request.arrived_s if request.first_token_s else None,
            decode_tok_s=request.decode_tok_s,
        )
