"""Measure steady decode speed at each number of streams.

Each number makes one cell. Its window opens once all its streams are decoding, and its rate counts the tokens that
arrive within the window.
"""

import asyncio
import math
import time
from itertools import pairwise

from rigserve.placement.cost.calibration import Measurement
from rigserve.validate.client.counters import Counters
from rigserve.validate.client.endpoint import RequestError
from rigserve.validate.client.prompts import story
from rigserve.validate.client.streams import Dialect, Trace, read_stream
from rigserve.validate.results import Decode, DecodeCell, no_errors
from rigserve.validate.sections.job import Job, standard_error
from rigserve.validate.sections.published import quoted

MIN_OCCUPANCY = 0.95
"""A cell is flagged `underfilled` unless this share of its streams is decoding, on average."""
_SLICES = 5
_PROMPT_TOKENS = 128
_MAX_TOKENS = 8192
_POLL_S, _RETRY_S, _PATIENCE_S = 0.02, 0.5, 2
STALL_S = 60
"""After its window, a cell in which no stream gets a token for this long has stalled."""


class _CellRun:
    """A cell run keeps a fixed number of streams decoding, and times one window of them."""

    def __init__(self, job: Job, dialect: Dialect, streams: int) -> None:
        self.job, self.dialect, self.streams = job, dialect, streams
        self.seconds = job.settings.seconds
        self.patience_s = max(_PATIENCE_S, 5 * dialect.ttft_s)
        """A request that waits longer, while no other starts, is taken to be queued."""
        self.end_s, self.refused = math.inf, 0
        self.traces: list[Trace] = []
        self.latest: dict[int, Trace] = {}
        self.errors: list[str] = []

    async def _stream(self, number: int) -> None:
        """Keep one request in flight until the window ends."""
        # One request should outlast the cell, but not by much, because a router reserves KV cache for `max_tokens`.
        enough = self.dialect.tok_s * (self.seconds + 2) * (2 if self.dialect.running_usage else 1.1)
        wanted = int(max(32, min(enough, _MAX_TOKENS)))
        while time.monotonic() < self.end_s:
            body = self.dialect.body(story(), self.job.endpoint.max_tokens_for(_PROMPT_TOKENS, wanted))
            trace = self.latest[number] = Trace()
            try:
                await read_stream(self.job.endpoint, self.dialect.path, body, trace, lambda now_s: now_s > self.end_s)
                wanted = min(2 * wanted, _MAX_TOKENS) if self.dialect.running_usage else wanted
            except RequestError as error:
                if error.status == 429:
                    self.refused += 1
                else:
                    self.errors.append(str(error))
                await asyncio.sleep(_RETRY_S)
            finally:
                self.traces.append(trace)

    async def _wait_for_streams(self) -> None:
        """Wait until every stream has a first token, or until the rest seem to be queued or failing."""
        started: set[int] = set()
        changed_s = time.monotonic()
        while len(started) < self.streams:
            await asyncio.sleep(_POLL_S)
            if new := {number for number, trace in self.latest.items() if trace.times_s} - started:
                started, changed_s = started | new, time.monotonic()
            # Only a request's own deadline limits the wait for the very first token. Missing it counts as an error.
            elif (started or self.errors or self.refused) and time.monotonic() > changed_s + self.patience_s:
                return

    async def _drain(self, tasks: list[asyncio.Task[None]]) -> None:
        """After the window, cancel the requests that have no token yet, and wait for the others to end or stall."""
        for number, task in enumerate(tasks):
            if not self.latest[number].times_s:
                task.cancel()
        while running := (await asyncio.wait(tasks, timeout=_POLL_S))[1]:
            last_token_s = max(trace.times_s[-1] if trace.times_s else 0 for trace in self.latest.values())
            if time.monotonic() > max(last_token_s, self.end_s) + STALL_S:
                self.errors += [f"a stream stalled for over {STALL_S:g} s" for task in running if task.cancel()]
                return

    async def measure(self) -> DecodeCell:
        before = await Counters.read(self.job.endpoint)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._stream(number)) for number in range(self.streams)]
            await self._wait_for_streams()
            start_s = time.monotonic() + min(2, self.seconds / 4)
            self.end_s = start_s + self.seconds
            await asyncio.sleep(self.end_s - time.monotonic())
            await self._drain(tasks)
        return self._summary(start_s, await before.delta(self.job.endpoint))

    def _summary(self, start_s: float, delta: Counters) -> DecodeCell:
        started = [trace for trace in self.traces if trace.times_s]
        edges = [start_s + self.seconds * index / _SLICES for index in range(_SLICES + 1)]
        totals = [sum(trace.tokens_at(edge) for trace in started) for edge in edges]
        rates = [(after - before) * _SLICES / self.seconds for before, after in pairwise(totals)]
        busy_s = sum(max(0, min(t.times_s[-1], self.end_s) - max(t.times_s[0], start_s)) for t in started)
        waits_s = [min([*trace.times_s[:1], self.end_s]) - trace.sent_s for trace in self.traces]
        underfilled = busy_s < MIN_OCCUPANCY * self.streams * self.seconds
        queued = underfilled and not self.errors and max(waits_s) > self.patience_s
        flags = {
            "errors": self.errors,
            "underfilled": underfilled,
            "capacity-limited": queued or self.refused or delta.preemptions,
            "eos-not-ignored": any(trace.finish_reason == "stop" for trace in started),
        }
        rate = sum(rates) / _SLICES
        point = Measurement("streams" if self.streams > 1 else "decode", self.streams, rate, delta.tokens_per_step)
        one_replica = self.streams == 1 or self.job.provenance.replicas == 1
        return DecodeCell(
            concurrency=self.streams,
            aggregate_tok_s=round(rate, 2),
            standard_error_tok_s=round(standard_error(rates), 2),
            mean_streams=round(busy_s / self.seconds, 2),
            seconds=self.seconds,
            errors=len(self.errors),
            flags=[name for name, raised in flags.items() if raised],
            tokens_per_step=delta.tokens_per_step,
            predicted_tok_s=self.job.predict(point) if one_replica and not underfilled else None,
        )


async def measure(job: Job) -> Decode:
    dialect, result = await job.dialect(), Decode(published=quoted(job, "decode"))
    for streams in job.settings.concurrency:
        job.log(f"{streams} stream(s) for {job.settings.seconds:g} s")
        cell_run = _CellRun(job, dialect, streams)
        cell = await cell_run.measure()
        bursts = [trace.buffered for trace in cell_run.traces if trace.times_s]
        timed = cell.aggregate_tok_s > 0 and 2 * sum(bursts) <= len(bursts)
        if not (timed or cell.errors):
            why = "the server refused with status 429" if cell_run.refused else "answers did not come token by token"
            result.notes.append(f"{streams} stream(s) were not measured: {why}.")
            continue
        result.cells.append(cell)
        result.notes += [f"At {streams} stream(s), {error}" for error in cell_run.errors[:1]]
        job.log(f"{cell.aggregate_tok_s:,.1f} tok/s {' '.join(cell.flags)}")
        if timed and cell.mean_streams:
            dialect = dialect._replace(tok_s=cell.aggregate_tok_s / cell.mean_streams)
    if not result.cells:
        result.status = "not measured"
        return result
    if not dialect.running_usage:
        result.notes.append("The server gives usage only at a stream's end, so its chunks are taken to be equal.")
    result.gates = [no_errors(sum(cell.errors for cell in result.cells))]
    return result
