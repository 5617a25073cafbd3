"""This package implements PipeSpec, which fills idle stages with a lone request's next chunk of draft tokens.

With k draft tokens a step, the drafter makes 2k + 1. For k = 2, after the last sampled token t:

    chunk A = [t, d1, d2]     an ordinary decode step
    chunk B = [d3, d4, d5]    the speculative chunk, which enters the pipeline before A is verified

B is *accepted* if d1, d2 and d3 all are, and d4 and d5 are then verified as usual. Otherwise B is *rolled back*.

The scheduler sees both chunks as one *double step* with 2k + 1 draft tokens, so vLLM rolls B back as it does any
rejected draft tokens. Only the ranks split the step in two. So nothing can be scheduled between A and B, and every
message between ranks follows from the step alone. docs/scheduling.md, under "Roll-back", goes through it step by step.

`policy` backs off when few chunks are accepted, `speculator` drafts, `chunks` splits the step, `runner` runs both
chunks, `verify` accepts or rejects them, and `snapshots` rolls recurrent states back. The package may import
`patches.attention`, the layers below that, `placement` and vLLM.
"""
