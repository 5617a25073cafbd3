"""This module spreads decoding requests evenly over the steps in flight."""

from collections import Counter
from collections.abc import Sequence


def decodes_in_step(due_steps: Sequence[int], step: int, stages: int) -> int:
    """Return how many decoding requests `step` should take. `due_steps` has the first step in which each may run.

    A request runs every `stages` steps, so one that is held back once stays in the next step's group from then on.
    """
    least, remainder = divmod(len(due_steps), stages)
    coming = Counter(due for due in due_steps if due > step)
    return least + (sum(count > least for count in coming.values()) < remainder)
