"""A broken drafter changes no output and only halves the speed, so nothing else would show it."""

from vllm.logger import init_logger

logger = init_logger("vllm.rigserve")

WINDOW_STEPS = 500
LOW_ACCEPTANCE = 0.3


class AcceptanceWatch:
    """Judges by first drafts, whose rate does not depend on how many follow. It warns once for each low spell."""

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
                "Only %.0f%% of first drafts were accepted, where about 80%% is usual. The usual cause is an MTP layer "
                "without its embedding: check that the last stage's checkpoint holds model.embed_tokens and the whole "
                "MTP layer. Answers are still right, but --mtp 0 would be faster.",
                100 * rate,
            )
