"""This module warns when few draft tokens are accepted.

A broken drafter changes no output and only halves the speed, so nothing else would reveal it.
"""

from vllm.logger import init_logger

logger = init_logger("vllm.rigserve")

WINDOW_STEPS = 500
LOW_ACCEPTANCE = 0.3


class AcceptanceMonitor:
    """Logs one warning each time that acceptance turns low.

    It counts only each step's first draft token, whose acceptance rate does not depend on how many follow it.
    """

    def __init__(self) -> None:
        self.steps = self.accepted = 0
        self.low = False

    def observe(self, accepted_drafts: int) -> None:
        self.steps += 1
        self.accepted += accepted_drafts > 0
        if self.steps < WINDOW_STEPS:
            return
        rate, was_low = self.accepted / self.steps, self.low
        self.steps = self.accepted = 0
        self.low = rate < LOW_ACCEPTANCE
        if self.low and not was_low:
            logger.warning(
                "Only %.0f%% of first draft tokens were accepted, where about 80%% is normal. The usual cause is an "
                "MTP layer without its embedding: check that the last stage's checkpoint holds model.embed_tokens and "
                "the whole MTP layer. Answers are still correct, but --mtp 0 would be faster.",
                100 * rate,
            )
