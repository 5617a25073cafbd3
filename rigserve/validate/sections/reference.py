"""Record and read a reference, which is text that a trusted server wrote, with its log-probabilities.

Rig owners keep these files, so later releases must still open them.
"""

import hashlib
import json
import math
import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from pydantic import Field, PositiveInt

from rigserve.common.errors import UserError
from rigserve.validate.client.endpoint import COMPLETIONS, Endpoint, RequestError
from rigserve.validate.client.prompts import WORKLOADS, filler
from rigserve.validate.client.replies import Completion
from rigserve.validate.client.streams import Unsupported
from rigserve.validate.folder import read_stored
from rigserve.validate.results import VERSION, Record

TOP_KS = (20, 5)
"""vLLM returns at most 20 log-probabilities for a token by default, and OpenAI's API allows 5."""
_LONG_SENTENCES = 240
"""These make about 3,000 tokens, more than the 2,048 keys beyond which sparse attention has to select."""
_LONG_CONTEXT = 6144
_MINUS_INFINITY = -9999
"""vLLM writes this value for minus infinity."""


class Position(NamedTuple):
    """A position holds one token of a text, its log-probability, and those of the likeliest tokens there."""

    token: str
    logprob: float
    top: dict[str, float]

    @property
    def finite(self) -> bool:
        return _MINUS_INFINITY < self.logprob < 1 and all(value < 1 for value in self.top.values()) and bool(self.top)


class Sample(Record):
    text: str
    tokens: PositiveInt
    positions: list[Position] = Field(min_length=1)
    """These cover the end of the text, which the server wrote, and not the prompt."""


class Reference(Record):
    version: int = VERSION
    sha256: str
    model: str
    top_k: PositiveInt
    samples: list[Sample] = Field(min_length=1)

    def digest(self) -> str:
        content = [self.model, self.top_k, [[each.text, each.tokens, each.positions] for each in self.samples]]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def read_reference(path: Path) -> Reference:
    reference = read_stored(path, Reference, "a reference from `rigserve validate record`")
    if reference.sha256 != reference.digest():
        raise UserError(f"{path} does not match its hash, so it has been edited or damaged; copy or record it again")
    return reference


async def score(endpoint: Endpoint, text: str, top_k: int) -> list[Position]:
    """Return the server's teacher-forced log-probabilities for each token of `text`. A missing value is NaN."""
    body = {"prompt": text, "echo": True, "logprobs": top_k, "max_tokens": 1, "temperature": 0}
    reply = Completion.of(await endpoint.post(COMPLETIONS, body))
    logprobs, count = reply.choice.logprobs, reply.usage and reply.usage.prompt_tokens
    if not (count and logprobs and logprobs.top_logprobs and len(logprobs.top_logprobs) >= count):
        raise Unsupported("the server gives no log-probabilities for a prompt")

    def number(value: float | None) -> float:
        return math.nan if value is None else max(value, _MINUS_INFINITY)

    rows = zip(logprobs.tokens[:count], logprobs.token_logprobs, logprobs.top_logprobs, strict=False)
    return [Position(token, number(p), {t: number(q) for t, q in (top or {}).items()}) for token, p, top in rows]


async def largest_top_k(endpoint: Endpoint, most: int = TOP_KS[0]) -> int:
    """Return the largest of `TOP_KS`, capped at `most`, that the server accepts as `logprobs`."""
    last_error = None
    for top_k in sorted({min(most, each) for each in TOP_KS}, reverse=True):
        try:
            await score(endpoint, "One, two, three", top_k)
            return top_k
        except RequestError as error:
            if not error.unsupported:
                raise
            last_error = error
    raise Unsupported(f"the server refuses to score a prompt ({last_error})")


def _prompts(count: int, context: int | None) -> Iterator[str]:
    rng = random.Random(4)
    own = [prompt for row in zip_longest(*WORKLOADS.values()) for prompt in row]
    for index, prompt in enumerate(islice(cycle(own), count)):
        long = index % 8 == 7 and (context or _LONG_CONTEXT) >= _LONG_CONTEXT
        before = " ".join(filler(_LONG_SENTENCES if long else index // len(own) * 4, rng))
        yield f"{before}\n\nTask: {prompt}\n\nResponse:\n".lstrip()


async def record(endpoint: Endpoint, samples: int, tokens: int, log: Callable[[str], None]) -> Reference:
    """Have a trusted server continue `samples` prompts by up to `tokens` tokens each, and score what it wrote."""
    top_k, kept = await largest_top_k(endpoint), []
    for number, prompt in enumerate(_prompts(samples, endpoint.context), 1):
        log(f"sample {number} of {samples}")
        reply = Completion.of(
            await endpoint.post(COMPLETIONS, {"prompt": prompt, "max_tokens": tokens, "temperature": 0})
        )
        if not (reply.choice.text and reply.usage and reply.usage.prompt_tokens):
            continue
        # Score the text as the server under test will, because decode and prefill round and tokenise differently.
        positions = await score(endpoint, text := prompt + reply.choice.text, top_k)
        if written := positions[reply.usage.prompt_tokens :]:
            if not all(position.finite for position in written):
                raise Unsupported("the server's log-probabilities are not finite")
            kept.append(Sample(text=text, tokens=len(positions), positions=written))
    if not kept:
        raise Unsupported("the server wrote nothing after any prompt")
    reference = Reference(sha256="", model=endpoint.model, top_k=top_k, samples=kept)
    return reference.model_copy(update={"sha256": reference.digest()})
