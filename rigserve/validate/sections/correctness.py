"""Send tasks with known answers to the server, several at once, and score its replies."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from rigserve.validate.client.endpoint import CHAT, RequestError
from rigserve.validate.client.replies import Completion, Message
from rigserve.validate.client.streams import Unsupported
from rigserve.validate.results import Correctness, Gate, Miss, Score, no_errors
from rigserve.validate.sections.job import Job, gather_limited
from rigserve.validate.sections.prefill import CONTEXT_SHARE
from rigserve.validate.sections.tasks import Task, computed, recall, schemas, tool_calls

FLOOR = 0.9
"""Generated tasks must reach this accuracy. They are easy on purpose, to find a broken engine, not to rank models."""
_USER_TASKS = "Your tasks"
_MISSES_KEPT = 5
_ANSWER_TOKENS = 512


class _Outcome(NamedTuple):
    got: str
    right: bool = False
    capped: bool = False
    error: RequestError | None = None


def _canonical(value: object) -> str:
    """Return `value` as text. Answers are compared in this form, because in Python `1 == True`."""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


async def _run_task(job: Job, task: Task, prompt_tokens: int) -> _Outcome:
    """Send one task and judge the reply. If `prompt_tokens` is 0, estimate the prompt's length from its bytes."""
    bound = prompt_tokens or 64 + (len(task.prompt.encode()) + len(json.dumps(task.options))) // 2
    body = {
        "messages": [{"role": "user", "content": task.prompt}],
        "temperature": 0,
        "max_tokens": job.endpoint.max_tokens_for(bound, job.settings.max_tokens),
    }
    try:
        choice = Completion.of(await job.endpoint.post(CHAT, body | dict(task.options))).choice
    except RequestError as error:
        return _Outcome(str(error), error=error)
    got, capped = _canonical(task.read(choice.message or Message(), task.wanted)), choice.finish_reason == "length"
    return _Outcome(job.endpoint.scrub(got), got == _canonical(task.wanted) and not capped, capped)


async def _score(job: Job, name: str, tasks: Sequence[Task], prompt_tokens: int = 0) -> Score:
    job.log(f"{name}: {len(tasks)} task(s)")
    # Long prompts run one at a time, because together they would overflow the KV cache and time out in the queue.
    streams = 1 if prompt_tokens else max(job.settings.concurrency)
    outcomes = await gather_limited(streams, (partial(_run_task, job, task, prompt_tokens) for task in tasks))
    errors = [outcome.error for outcome in outcomes if outcome.error]
    if sum(error.unsupported for error in errors) == len(tasks):
        raise Unsupported(str(errors[0]))
    misses = [
        Miss(task=number, wanted=_canonical(task.wanted)[:300], got=outcome.got)
        for number, (task, outcome) in enumerate(zip(tasks, outcomes, strict=True), 1)
        if not outcome.right
    ]
    return Score(
        name=name,
        tasks_sha256=hashlib.sha256(json.dumps([task[:2] for task in tasks]).encode()).hexdigest(),
        asked=len(tasks),
        right=len(tasks) - len(misses),
        capped=sum(outcome.capped for outcome in outcomes),
        errors=len(errors),
        misses=misses[:_MISSES_KEPT],
    )


def _floor(job: Job, score: Score) -> float | None:
    """Return the accuracy that a group must reach: the baseline's less two standard errors, or else the default."""
    known = job.settings.baseline.get(Correctness).scores if job.settings.baseline else []
    for good in known:
        alike = good.name == score.name and (good.tasks_sha256 == score.tasks_sha256 or score.name != _USER_TASKS)
        if alike and not good.errors:  # Failed requests would lower the floor.
            return round(max(0, good.accuracy - 2 * good.standard_error), 4)
    return None if score.name == _USER_TASKS else FLOOR


async def measure(job: Job) -> Correctness:
    settings, limit, errors = job.settings, job.endpoint.context, 0
    result = Correctness(concurrency=max(settings.concurrency), max_tokens=settings.max_tokens)
    groups = {"Computed answers": computed(), "Tool calls": tool_calls(), "JSON schemas": schemas()}
    recalls = {f"Recall at {tokens:,}": tokens for tokens in settings.contexts}
    for name in [*groups, *recalls, *[_USER_TASKS] * bool(settings.tasks)]:
        try:
            if tokens := recalls.get(name):
                if limit and tokens > limit:
                    raise Unsupported(f"the server's context is {limit:,}")
                tokens = min(tokens, int(CONTEXT_SHARE * limit) - min(_ANSWER_TOKENS, limit // 4)) if limit else tokens
                tasks = list(recall(await job.sentences_for(tokens - 128)))
                score = await _score(job, name, tasks, round(tokens / CONTEXT_SHARE))
            else:
                score = await _score(job, name, list(groups.get(name, settings.tasks)))
        except Unsupported as reason:
            result.notes.append(f"{name}: not measured, as {reason}")
            continue
        except RequestError as error:
            errors += 1
            result.notes.append(f"{name}: not measured, as a request failed: {error}")
            continue
        job.log(f"{score.right} right, {score.capped} at the output cap, {score.errors} failed")
        result.scores.append(score)
        if floor := _floor(job, score):
            result.gates.append(Gate(name=name, value=score.accuracy, at_least=floor))
        elif settings.baseline:
            result.notes.append(f"{name}: no gate, as the baseline has no score on these tasks that is clear of zero.")
    if result.scores or errors:
        result.gates.append(no_errors(errors + sum(score.errors for score in result.scores)))
    else:
        result.status = "not measured"
    return result
