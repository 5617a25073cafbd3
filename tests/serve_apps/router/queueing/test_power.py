"""Tests the power limit and the reading of a meter."""

import asyncio

import pytest

from rigserve.serve_apps.protocol.link import Usage
from rigserve.serve_apps.router.queueing.admission import Admission
from rigserve.serve_apps.router.queueing.capacity import QueuedRequest, ReplicaCapacity
from rigserve.serve_apps.router.queueing.power import PowerLimiter, read_meter
from rigserve.serve_apps.router.requests.keys import Key


@pytest.mark.parametrize(
    ("readings", "running"),
    [([], 1), ([800], 8), ([926], 4), ([999], 1), ([1000], 0), ([1200, None, None], 0), ([800, *[None] * 3], 1)],
)
def test_less_is_admitted_as_the_draw_nears_the_limit(readings, running):
    queue = Admission(100, 1000)
    queue.replicas, power_limiter = (
        [replica := ReplicaCapacity("r", 8, 10_000)],
        PowerLimiter(1000, None, None, [queue]),
    )
    for draw_w in readings:
        power_limiter.on_reading(draw_w)
    for _ in range(10):
        queue.join(QueuedRequest(Key(name="a", key="a"), Usage(1)))
    assert (replica.sequences, queue.demand) == (running, 2 * (running == 8))
    power_limiter.on_reading(0)
    assert replica.sequences == 8


@pytest.mark.parametrize(
    ("command", "watts"),
    [
        ("echo ' 1784.5 W'", 1784.5),
        ("echo 1,784", None),
        ("sh -c 'echo 5; exit 1'", None),
        ("yes 1", None),
        ("/no", None),
    ],
)
def test_a_meter_gives_one_number_or_none(command, watts):
    assert asyncio.run(read_meter(command)) == watts
