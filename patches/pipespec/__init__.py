"""PipeSpec: a lone request sends chunk B down the pipeline behind chunk A, on the bet that all of A is accepted.

With k drafts a step, the drafter makes 2k + 1. A is the last token and the first k. B is the *bet* and the last k.
To the scheduler, both are one *double* step with 2k + 1 drafts, which vLLM rolls back as it does any other. The ranks
cut it in two, so nothing can come between A and B, and every message follows from the step alone.
"""
