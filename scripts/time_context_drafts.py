"""Print what context drafts cost the scheduler's process for a prompt of 500,000 tokens, in CPU time.

The text is random, with word frequencies like a language's. The output copies a part of it, and changes every
twentieth token.
"""

import time
from statistics import median

import numpy as np

from rigserve.patches.context.drafter import ContextDrafter
from rigserve.patches.context.index import SLICE_TOKENS

PROMPT_TOKENS, OUTPUT_TOKENS = 500_000, 2000


def main() -> None:
    prompt = (np.random.default_rng(0).zipf(1.2, PROMPT_TOKENS) % 150_000).tolist()
    drafter, slices, look_ups = ContextDrafter(prompt, PROMPT_TOKENS + OUTPUT_TOKENS), [], []
    for _ in range(0, PROMPT_TOKENS, SLICE_TOKENS):
        began = time.thread_time()
        drafter.index.index_slice()
        slices.append(time.thread_time() - began)
    for number, token in enumerate(prompt[1000 : 1000 + OUTPUT_TOKENS]):
        began = time.thread_time()
        drafter.extend([token + (number % 20 == 19)])
        if drafter.copied_to != drafter.index.length:
            look_ups.append(time.thread_time() - began)
    print(f"Indexing: {len(slices)} slices, median {1e3 * median(slices):.1f} ms")
    print(f"A look-up: median {1e3 * median(look_ups):.3f} ms, 99th percentile {1e3 * np.quantile(look_ups, 0.99):.3f}")


if __name__ == "__main__":
    main()
