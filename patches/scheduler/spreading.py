"""Share decoding requests evenly among the steps in flight."""

from collections import Counter
from collections.abc import Sequence


def decodes_in_step(due_steps: Sequence[int], step: int, stages: int) -> int:
    """How many requests this step should take. `due_steps` holds the step from which each may run again.

    A request comes round every `stages` steps, so one that is held back joins the next step's group for good.
    """
    least, spare = divmod(len(due_steps), stages)
    coming = Counter(due for due in due_steps if due > step)
    return least + (sum(count > least for count in coming.values()) < spare)
