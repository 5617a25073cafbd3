"""Measure one stream on realistic prompts, because with draft tokens its speed depends on the text."""

from statistics import median

from rigserve.placement.cost.calibration import Measurement
from rigserve.validate.client.counters import Counters
from rigserve.validate.client.prompts import EDITS, WORKLOADS
from rigserve.validate.client.streams import Trace, read_stream
from rigserve.validate.results import Chat, ChatWorkload, no_errors
from rigserve.validate.sections.job import Job, standard_error

ANSWER_TOKENS = 384
"""cebeuq's published chat figures use the same length."""
_PROMPT_TOKENS, _EDIT_PROMPT_TOKENS = 256, 512


async def measure(job: Job) -> Chat:
    endpoint, dialect, result = job.endpoint, await job.dialect(chat=True), Chat(gates=[no_errors(0)])
    for name, prompts in WORKLOADS.items():
        if name == EDITS and endpoint.context and endpoint.context < _EDIT_PROMPT_TOKENS + ANSWER_TOKENS:
            result.notes.append("The edits prompts were not measured: the server's context is too short for them.")
            continue
        prompt_tokens = _EDIT_PROMPT_TOKENS if name == EDITS else _PROMPT_TOKENS
        max_tokens = endpoint.max_tokens_for(prompt_tokens, min(ANSWER_TOKENS, job.settings.max_tokens))
        job.log(f"{len(prompts)} {name} prompts")
        before = await Counters.read(endpoint)
        bodies = (dialect.body(prompt, max_tokens, ignore_eos=False) for prompt in prompts)
        traces = [await read_stream(endpoint, dialect.path, body, Trace()) for body in bodies]
        delta = await before.delta(endpoint, len(prompts))
        if not (decoded := [trace.decoded for trace in traces if all(trace.decoded) and not trace.buffered]):
            result.notes.append(f"The {name} prompts were not measured: each answer came all at once.")
            continue
        tokens, seconds = map(sum, zip(*decoded, strict=True))
        # MTP's counters say nothing of context drafts, so they cannot predict the speed of edits.
        predicted = None if name == EDITS else job.predict(Measurement("decode", 1, 0, delta.tokens_per_step))
        workload = ChatWorkload(
            name=name,
            prompts=len(decoded),
            tokens=round(tokens),
            tok_s=round(tokens / seconds, 2),
            standard_error_tok_s=round(standard_error([tokens / seconds for tokens, seconds in decoded]), 2),
            ttft_s=round(median(trace.ttft_s for trace in traces), 4),
            acceptance=delta.acceptance,
            tokens_per_step=delta.tokens_per_step,
            predicted_tok_s=predicted,
        )
        result.workloads.append(workload)
    if not result.workloads:
        result.status, result.gates = "not measured", []
    elif all(workload.acceptance is None for workload in result.workloads):
        result.notes.append("Draft acceptance was not measured: the server does not draft, or does not count it.")
    return result
