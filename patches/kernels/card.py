"""Read the card's limits, so that launchers size their grids for the card in use and not for one model of it."""

from functools import cache
from typing import Any, NamedTuple

import triton


class DeviceLimits(NamedTuple):
    sms: int
    """The number of streaming multiprocessors (SMs)."""
    shared_bytes: int
    """The most shared memory that one program may ask for."""

    @property
    def large_shared_memory(self) -> bool:
        """Say whether the card has sm_80's shared memory or more, which the larger tiles need. sm_120 has 99 KiB."""
        return self.shared_bytes >= 160 << 10


def current_limits() -> DeviceLimits:
    """Return the current card's limits, or those of a small made-up card under Triton's interpreter."""
    if triton.knobs.runtime.interpret:
        return DeviceLimits(sms=8, shared_bytes=99 << 10)
    driver = triton.runtime.driver.active
    return _describe(driver, driver.get_current_device())


@cache
def _describe(driver: Any, device: int) -> DeviceLimits:
    properties = driver.utils.get_device_properties(device)
    return DeviceLimits(properties["multiprocessor_count"], properties["max_shared_mem"])
