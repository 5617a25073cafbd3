"""Measure prefill speed without the prefix cache, as a prompt's tokens divided by the time to its first token."""

import random
from statistics import median
from typing import NamedTuple

from rigserve.placement.cost.calibration import Measurement
from rigserve.validate.client.counters import Counters
from rigserve.validate.client.endpoint import RequestError
from rigserve.validate.client.prompts import filler, uncached
from rigserve.validate.client.streams import Trace, read_stream
from rigserve.validate.results import Prefill, PrefillCell, no_errors
from rigserve.validate.sections.job import Job, standard_error
from rigserve.validate.sections.published import quoted

CONTEXT_SHARE = 0.97
"""A prompt may fill this share of the context, because its length is only an estimate until the server counts it."""
_MAX_CACHED_SHARE = 0.02
"""This share of a prompt may come from the prefix cache without a flag, to allow for a chat template's opening."""


class _Timing(NamedTuple):
    tokens: int
    ttft_s: float
    cached: int
    delta: Counters


async def _time_prompt(job: Job, tokens: int) -> _Timing:
    endpoint, dialect = job.endpoint, await job.dialect()
    sentences = await job.sentences_for(min(tokens, int(CONTEXT_SHARE * (endpoint.context or 2 * tokens))) - 16)
    body = dialect.body(uncached(" ".join(filler(sentences, random.Random()))), 1)
    before = await Counters.read(endpoint)
    trace = await read_stream(endpoint, dialect.path, body, Trace())
    if not trace.usage.prompt_tokens:
        raise RequestError("the stream had no usage")
    details = trace.usage.prompt_tokens_details
    cached = details.cached_tokens or 0 if details else 0
    return _Timing(trace.usage.prompt_tokens, trace.ttft_s, cached, await before.delta(endpoint, requests=1))


def _cell(job: Job, asked: int, timings: list[_Timing]) -> PrefillCell:
    """Summarise the prompts of one length by the one whose rate is the median."""
    rates = [each.tokens / each.ttft_s for each in timings]
    middle = sorted(timings, key=lambda each: each.tokens / each.ttft_s)[(len(timings) - 1) // 2]
    counted = [each for each in timings if each.delta.prompt_tokens is not None]
    timed = [each.tokens / each.delta.prefill_s for each in timings if each.delta.prefill_s]
    flags = {
        "cached": any(each.cached > _MAX_CACHED_SHARE * each.tokens for each in timings),
        "counter-disagrees": any(abs((each.delta.prompt_tokens or 0) / each.tokens - 1) > 0.02 for each in counted),
    }
    return PrefillCell(
        asked_tokens=asked,
        prompt_tokens=middle.tokens,
        ttft_s=round(middle.ttft_s, 4),
        client_tok_s=round(middle.tokens / middle.ttft_s, 1),
        standard_error_tok_s=round(standard_error(rates), 1),
        server_tok_s=round(median(timed), 1) if timed else None,
        server_prompt_tokens=None if middle.delta.prompt_tokens is None else round(middle.delta.prompt_tokens),
        flags=[name for name, raised in flags.items() if raised],
        predicted_tok_s=job.predict(Measurement("prefill", middle.tokens, 0)),
    )


async def measure(job: Job) -> Prefill:
    result, limit, errors = Prefill(published=quoted(job, "prefill")), job.endpoint.context, 0
    for tokens in job.settings.contexts:
        if limit and tokens > limit:
            result.notes.append(f"{tokens:,} tokens were not measured: the server's context is {limit:,}.")
            continue
        try:
            if not result.cells:
                job.log("a first long prompt, which is not counted")
                await _time_prompt(job, tokens)
            job.log(f"{job.settings.repeats} prompt(s) of {tokens:,} tokens")
            timings = [await _time_prompt(job, tokens) for _ in range(job.settings.repeats)]
            result.cells.append(_cell(job, tokens, timings))
            job.log(f"{result.cells[-1].client_tok_s:,.0f} tok/s")
        except RequestError as error:
            errors += not (error.unsupported or error.status == 413)
            result.notes.append(f"{tokens:,} tokens were not measured: {error}")
    if any(cell.server_prompt_tokens is None for cell in result.cells):
        result.notes.append("The server has no counter of prompt tokens to check these against.")
    if result.cells or errors:
        result.gates = [no_errors(errors)]
    else:
        result.status = "not measured"
    return result
