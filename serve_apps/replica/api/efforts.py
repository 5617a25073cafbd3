"""Maps each reasoning effort to the nearest that the model's chat template knows.

A template takes an effort that it does not know for its default, which is often the longest thinking. So the template
is rendered with each effort, and with a made-up one to find that default.
"""

import re
from collections.abc import Awaitable, Callable
from typing import get_args

from rigserve.serve_apps.protocol.service import Effort

EFFORTS: tuple[str, ...] = get_args(Effort)
_MADE_UP = "unheard-of"


async def effort_map(render: Callable[[str], Awaitable[str | None]]) -> dict[str, str]:
    """`render` returns the prompt for an effort, or None if the template refuses that effort."""
    prompts = {effort: await render(effort) for effort in EFFORTS}
    default = await render(_MADE_UP)
    known = [effort for effort, prompt in prompts.items() if prompt not in (None, default)]
    if default is not None and (alike := [effort for effort in EFFORTS[1:] if prompts[effort] == default]):
        # The default is the effort that its prompt names, or else the highest.
        known.append(next((each for each in alike[::-1] if re.search(rf"\b{each}\b", default, re.I)), alike[-1]))
    # A client that asks for any thinking gets some. Between two that are as near, it gets the higher.
    thinking = [EFFORTS.index(effort) for effort in known if effort != "none"]
    return {
        effort: EFFORTS[min(thinking, key=lambda other: (abs(other - level), -other))]
        for level, effort in enumerate(EFFORTS)
        if effort not in known and thinking
    }
