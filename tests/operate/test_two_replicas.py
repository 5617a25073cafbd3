"""Kill a rank of one of two replicas, each of two stages with every kind of draft, under eight greedy streams."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.operate.streams import begin
from tests.servers import Server, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.long]

PENALTIES = [{}, {"frequency_penalty": 0.5}, {"presence_penalty": 1.0}, {"repetition_penalty": 1.3}]
"""The first two penalties count only the answer's tokens, so they show if the earlier ones had become a prompt."""


def test_no_stream_ends_and_each_has_the_text_of_an_undisturbed_run(tiny_glm):
    with Server(
        tiny_glm, program=(sys.executable, "-m", "tests.operate.test_two_replicas"), CUDA_VISIBLE_DEVICES=""
    ) as server:
        api = server.api
        wait_for(lambda: api.metric("rigserve_ready_replicas") == 2, 300, "both replicas")

        def begin_one(number):
            options = {"ignore_eos": True} | PENALTIES[number % 4]
            return begin(api.url, "m", "chat", f"Story number {number}", 120, **options)

        def begin_all():
            with ThreadPoolExecutor(8) as pool:
                return list(pool.map(begin_one, range(8)))

        undisturbed, streams = [finish() for finish in begin_all()], begin_all()
        made = api.metric("vllm:generation_tokens_total")
        wait_for(lambda: api.metric("vllm:generation_tokens_total") > made + 160, 120, "part of each answer")
        next(each for each in server.processes if "ray::Rank" in " ".join(each.cmdline())).kill()
        assert [finish() for finish in streams] == undisturbed
        assert api.metric("rigserve_retries_total") == 4


def serve(model):
    from rich.console import Console

    from rigserve.cli.serve import wait_for_interrupt
    from rigserve.cluster.runtime.local import on_loopback
    from rigserve.embedded import free_port, serving
    from rigserve.placement.hardware.logical import logical_host
    from rigserve.placement.plan import Layout, Stage
    from rigserve.serve_apps.protocol.service import Service

    stages = [Stage(gpu="cpu", layers=4, kernels="portable")] * 2
    layout = Layout(tp=1, stages=stages, context=1024, max_seqs=8, mtp=2, pipespec=True, context_drafts=True)
    service = Service(served_name="m", model=model, layout=layout, replicas={"min": 2, "max": 2})
    host = on_loopback(logical_host("desk", 4), True)
    with serving(service, host, free_port(0), Console(), True) as url, suppress(KeyboardInterrupt):
        print(f"Serving m at {url}/v1", flush=True)
        wait_for_interrupt()


if __name__ == "__main__":
    serve(sys.argv[1])
