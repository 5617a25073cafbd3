"""Tests that the cards' readings outlast a fault of Ray's head. Calls into Ray are fakes."""

import asyncio
import threading

import pytest
import ray

from rigserve.cluster.host.node import HOST_LABEL
from rigserve.cluster.host.readings import GpuReading
from rigserve.serve_apps.router.queueing import sensors as sensors_module
from rigserve.serve_apps.router.queueing.sensors import Sensors

CARD = GpuReading("desk", 0, {"power_watts": 100})


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_head_that_does_not_answer_gives_empty_readings_until_it_does(monkeypatch, fault):
    answers = threading.Event()

    def nodes():
        if not answers.wait(5 if fault == "hangs" else 0):
            raise ray.exceptions.RpcError("The head did not answer.")
        return [{"NodeID": "n", "Alive": True, "Labels": {HOST_LABEL: "desk"}}]

    async def read_node(self, node_id):
        return [CARD]

    async def run():
        sensors, seen = Sensors(), []
        for change, wait_s in ((answers.set, 5), (answers.clear, 0.05), (answers.set, 5)):
            change()
            monkeypatch.setattr(sensors_module, "_HEAD_S", wait_s)
            seen += await sensors.read()
        return seen

    monkeypatch.setattr(ray, "nodes", nodes)
    monkeypatch.setattr(Sensors, "_read_node", read_node)
    monkeypatch.setattr(sensors_module, "_FRESH_S", 0)
    monkeypatch.setattr(sensors_module, "_ANSWER_S", 0)
    assert asyncio.run(run()) == [CARD, CARD._replace(readings={}), CARD]
