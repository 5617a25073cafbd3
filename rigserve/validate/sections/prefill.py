"""Cold prefill: a prompt's tokens over the time to its first token."""

import random
from statistics import median
from typing import NamedTuple

from rigserve.placement.cost.calibration import Measurement
from rigserve.validate.client.counters import Counters
from rigserve.validate.client.endpoint import RequestError
from rigserve.validate.client.prompts import cold, filler
from rigserve.validate.client.streams import Trace, follow
from rigserve.validate.results import Prefill, PrefillCell, no_errors
from rigserve.validate.sections.job import Job, standard_error
from rigserve.validate.sections.published import quoted

FITS = 0.97
"""Of the context. A prompt's length is only estimated until the server has counted it."""
_CACHED = 0.02
"""A template's opening may come from the cache."""


class _Shot(NamedTuple):
    tokens: int
    ttft_s: float
    cached: int
    gain: Counters


async def _shoot(job: Job, tokens: int) -> _Shot:
    endpoint, dialect = job.endpoint, await job.dialect()
    sentences = await job.sentences_for(min(tokens, int(FITS * (endpoint.context or 2 * tokens))) - 16)
    body, before = dialect.body(cold(" ".join(filler(sentences, random.Random()))), 1), await Counters.read(endpoint)
    trace = await follow(endpoint, dialect.path, body, Trace())
    if not trace.usage.prompt_tokens:
        raise RequestError("the stream had no usage")
    details = trace.usage.prompt_tokens_details
    cached = details.cached_tokens or 0 if details else 0
    return _Shot(trace.usage.prompt_tokens, trace.ttft_s, cached, await before.gain(endpoint, requests=1))


def _cell(job: Job, asked: int, shots: list[_Shot]) -> PrefillCell:
    rates = [shot.tokens / shot.ttft_s for shot in shots]
    middle = sorted(shots, key=lambda shot: shot.tokens / shot.ttft_s)[(len(shots) - 1) // 2]
    counted = [shot for shot in shots if shot.gain.prompt_tokens is not None]
    timed = [shot.tokens / shot.gain.prefill_s for shot in shots if shot.gain.prefill_s]
    flags = {
        "cached": any(shot.cached > _CACHED * shot.tokens for shot in shots),
        "counter-disagrees": any(abs((shot.gain.prompt_tokens or 0) / shot.tokens - 1) > 0.02 for shot in counted),
    }
    return PrefillCell(
        asked_tokens=asked,
        prompt_tokens=middle.tokens,
        ttft_s=round(middle.ttft_s, 4),
        client_tok_s=round(middle.tokens / middle.ttft_s, 1),
        standard_error_tok_s=round(standard_error(rates), 1),
        server_tok_s=round(median(timed), 1) if timed else None,
        server_prompt_tokens=None if middle.gain.prompt_tokens is None else round(middle.gain.prompt_tokens),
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
                job.say("a first long prompt, which is not counted")
                await _shoot(job, tokens)
            job.say(f"{job.settings.repeats} prompt(s) of {tokens:,} tokens")
            result.cells.append(_cell(job, tokens, [await _shoot(job, tokens) for _ in range(job.settings.repeats)]))
            job.say(f"{result.cells[-1].client_tok_s:,.0f} tok/s")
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
