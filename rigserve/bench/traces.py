"""This module reads the traces that `bench pipeline --trace` replays, and scripts MTP's draft tokens for them."""

import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from rigserve.common.errors import UserError
from rigserve.common.files import read_text
from rigserve.common.unicode import well_formed

MOST_BYTES, MOST_TOKENS, LEAST_ANSWER_TOKENS = 16 << 20, 32_000, 8
RIGHT, RIGHT_IN_COPY, COPY_TOKENS = 0.745, 0.95, 8
"""An MTP draft token is right with the first chance, or with the second inside a copied run of that many tokens."""
_FORM = '{"prompt": TEXT, "answer": TEXT}'


class Trace(NamedTuple):
    prompt: list[int]
    answer: list[int]


def read_texts(path: Path) -> dict[int, tuple[str, str]]:
    """Return each prompt and its answer, by line number."""
    texts = {}
    for number, line in enumerate(read_text(path, MOST_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "it nests too deeply")
            raise UserError(f"line {number} of {path} is not JSON ({problem}); each line must be {_FORM}") from None
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("prompt", "answer")):
            raise UserError(f"line {number} of {path} must be {_FORM}")
        texts[number] = well_formed(entry["prompt"]), well_formed(entry["answer"])
    if not texts:
        raise UserError(f"{path} is empty; each line must be {_FORM}")
    return texts


def tokenize(texts: dict[int, tuple[str, str]], encode: Callable[[str], list[int]]) -> list[Trace]:
    traces = []
    for number, pair in texts.items():
        traces.append(trace := Trace(*map(encode, pair)))
        if not trace.prompt or len(trace.answer) < LEAST_ANSWER_TOKENS:
            raise UserError(
                f"trace line {number} needs a prompt, and an answer of {LEAST_ANSWER_TOKENS} tokens or more"
            )
        if (tokens := len(trace.prompt) + len(trace.answer)) > MOST_TOKENS:
            raise UserError(f"trace line {number} has {tokens:,} tokens, and the limit is {MOST_TOKENS:,}")
    return traces


def copied(tokens: Sequence[int]) -> list[bool]:
    """Return, for each token, whether it lies in a run of `COPY_TOKENS` tokens that also occurs earlier."""
    seen, inside = set(), [False] * len(tokens)
    for start in range(len(tokens) - COPY_TOKENS + 1):
        if (run := tuple(tokens[start : start + COPY_TOKENS])) in seen:
            inside[start : start + COPY_TOKENS] = [True] * COPY_TOKENS
        seen.add(run)
    return inside


def mtp_script(trace: Trace, seed: int) -> list[int]:
    """Return the token that MTP drafts for each position of the trace."""
    tokens, chance = [*trace.prompt, *trace.answer], random.Random(seed).random
    return [
        token if chance() < (RIGHT_IN_COPY if inside else RIGHT) else token ^ 1
        for token, inside in zip(tokens, copied(tokens), strict=True)
    ]
