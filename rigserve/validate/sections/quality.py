"""Measure how close the server's token distributions are to a reference's, on the reference's own text."""

import math
from statistics import fmean, stdev
from typing import Any

from rigserve.validate.client.streams import Unsupported
from rigserve.validate.folder import RunFolder
from rigserve.validate.results import Gate, Quality, Statistics
from rigserve.validate.sections.job import Job
from rigserve.validate.sections.reference import Position, Reference, largest_top_k, score

AGREEMENT, NLL_RATIO = 0.95, 1.02
"""These default limits are the ones that block a release in cebeuq's published gate."""
_TINY = 1e-7
"""A server that computes in fp32 cannot tell a remaining probability below this from zero."""


def agrees(expected: Position, actual: Position) -> bool:
    """Return whether both rank the same token first. If the reference has a tie for first, either token will do."""
    return expected.top.get(max(actual.top, key=actual.top.__getitem__)) == max(expected.top.values())


def kl_divergence(expected: Position, actual: Position) -> float:
    """Return the KL divergence over the tokens that both list, with all other tokens merged into one.

    Merging tokens can only lower the divergence, so the result is a lower bound.
    """
    shared = sorted(expected.top.keys() & actual.top.keys())
    p, q = ([math.exp(position.top[token]) for token in shared] for position in (expected, actual))
    pairs = zip([*p, 1 - sum(p)], [*q, 1 - sum(q)], strict=True)
    return max(0, sum(a * math.log(a / max(b, _TINY)) for a, b in pairs if a > _TINY))


async def _pairs(job: Job, reference: Reference, top_k: int) -> list[tuple[Position, Position]]:
    """Have the server score the reference's texts, and pair each reference position with the server's."""
    pairs: list[tuple[Position, Position]] = []
    for sample in reference.samples:
        if sample.tokens >= (job.endpoint.context or math.inf):
            raise Unsupported(f"the reference has a text of {sample.tokens:,} tokens, which the context cannot hold")
        scored = (await score(job.endpoint, sample.text, top_k))[-len(sample.positions) :]
        if [each.token for each in scored] != [each.token for each in sample.positions]:
            raise Unsupported("the server splits text into other tokens than the reference's server did")
        pairs += zip(sample.positions, scored, strict=True)
    return pairs


def _figures(pairs: list[tuple[Position, Position]]) -> dict[Any, float]:
    expected_nll, nll = (-fmean(position.logprob for position in side) for side in zip(*pairs, strict=True))
    return {
        "top1_agreement": fmean(agrees(*pair) for pair in pairs),
        "nll": nll,
        "nll_ratio": max(nll, _TINY) / max(expected_nll, _TINY),
        "kl": fmean(kl_divergence(*pair) for pair in pairs),
    }


def _gates(result: Quality, baseline: RunFolder | None) -> list[Gate]:
    agreement, ratio, kl = AGREEMENT, NLL_RATIO, None
    if baseline and (good := baseline.get(Quality).figures):
        agreement = good["top1_agreement"].min - max(2 * good["top1_agreement"].sd, 0.005)
        ratio = good["nll_ratio"].max + max(2 * good["nll_ratio"].sd, 0.01)
        kl = 1.25 * good["kl"].max + 0.001
    figures = result.figures
    gates = [
        Gate(name="Top-1 agreement", value=figures["top1_agreement"].mean, at_least=agreement),
        Gate(name="NLL over the reference's", value=figures["nll_ratio"].mean, at_most=ratio),
    ]
    return [*gates, Gate(name="KL divergence", value=figures["kl"].mean, at_most=kl)] if kl else gates


async def measure(job: Job) -> Quality:
    if not (reference := job.settings.reference):
        raise Unsupported("no --reference was given; `rigserve validate record` makes one")
    top_k, runs, not_finite = await largest_top_k(job.endpoint, reference.top_k), [], 0
    for number in range(job.settings.repeats):
        job.log(f"run {number + 1} of {job.settings.repeats}, on {len(reference.samples)} texts")
        pairs = await _pairs(job, reference, top_k)
        not_finite += len(pairs) - len(finite := [pair for pair in pairs if pair[1].finite])
        if finite:
            runs.append(_figures(finite))
    result = Quality(
        reference_sha256=reference.sha256,
        reference_model=reference.model,
        positions=len(pairs),
        runs=len(runs),
        kl_top_k=top_k,
        notes=[f"KL is over the top {top_k} tokens only, with the rest as one, so the full figure is no smaller."],
    )
    if runs:
        for name in runs[0]:
            values = [run[name] for run in runs]
            sd = stdev(values) if len(values) > 1 else 0
            result.figures[name] = Statistics(mean=fmean(values), sd=sd, min=min(values), max=max(values))
        result.gates = _gates(result, job.settings.baseline)
    result.gates.append(Gate(name="Log-probabilities that are not finite", value=not_finite, at_most=0))
    return result
