"""Real CPU engines restart on the weights that are in memory, under real Serve. The tests share a cluster, in order."""

import json
import shutil
import signal
from contextlib import suppress

import psutil
import pytest
import ray
from ray import serve
from rich.console import Console

from rigserve import app
from rigserve.cluster.runtime.keeper import NAMESPACE
from rigserve.cluster.runtime.local import on_loopback
from rigserve.cluster.state.kept import read_kept
from rigserve.cluster.state.replicas import read_records
from rigserve.embedded import deploy, free_port, serving
from rigserve.placement.hardware.logical import logical_host
from rigserve.placement.plan import Layout, Stage
from rigserve.serve_apps.protocol.service import Service
from tests.servers import START_S, Api, running, wait_for

pytestmark = [pytest.mark.engine, pytest.mark.long]

STAGES = [Stage(gpu="cpu", layers=4, kernels="portable", kv_cache="nvfp4")] * 2
"""With this cache, loading also rescales some weights in place, which must not happen twice."""
LAYOUT = Layout(tp=1, stages=STAGES, context=512, mtp=2, pipespec=True, draft_weights="int8")
PROMPT = list(range(64, 104))


class Site:
    def __init__(self, service, url):
        self.service, self.api, self.known = service, Api(url), set()
        self.next_replica()
        self.answers = self.ask()

    def ask(self):
        return self.api.greedy(PROMPT, 16)[0], self.api.teacher_forced(PROMPT)

    def next_replica(self):
        """Return the record of a replica that did not serve before."""

        def new():
            return [each for each in read_records()[0] if each.serving and each.name not in self.known]

        (record,) = wait_for(new, START_S, "a new replica")
        self.known.add(record.name)
        wait_for(lambda: self.api.http.get("/health").is_success, 30, "the router")
        for crash in read_records()[1]:
            crash.forget()
        return record

    def change(self, **changes):
        deploy(app.build(self.service.model_dump() | changes), verbose=False)


def processes(title):
    found = []
    for process in running(psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            found += [process] * (title in " ".join(process.cmdline()))
    return found


def await_free_cards(count):
    wait_for(lambda: ray.available_resources().get("GPU") == count, 60, f"{count} free cards")
    wait_for(lambda: len(processes("ray::Keeper")) == len(read_kept()) == 2 - count // 2, 10, "the keepers' end")


@pytest.fixture(scope="module")
def model(tiny_glm, tmp_path_factory):
    return shutil.copytree(tiny_glm, tmp_path_factory.mktemp("kept") / "model")


@pytest.fixture(scope="module")
def site(model):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    service = Service(served_name="m", model=str(model), layout=LAYOUT, router={"port": (port := free_port(0))})
    with serving(service, on_loopback(logical_host("desk", 4), True), port, Console()) as url:
        yield Site(service, url)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("victim", ["ray::Rank", "ServeReplica:rigserve:Engine"])
def test_after_a_crash_no_weight_is_read_although_other_cards_are_free(site, victim):
    ranks = processes("ray::Rank")
    processes(victim)[-1].kill()
    assert (site.next_replica().kept_stages, running(ranks), site.ask()) == ([0, 1], [], site.answers)
    assert site.api.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    await_free_cards(2)


def test_a_changed_context_keeps_the_weights(site):
    site.service = site.service.model_copy(update={"layout": LAYOUT.model_copy(update={"context": 768, "mtp": 3})})
    site.change()
    assert (site.next_replica().kept_stages, site.ask()) == ([0, 1], site.answers)
    assert len(site.api.greedy(PROMPT * 16, 4)[0]) == 4


def test_a_changed_checkpoint_is_read(site, model):
    shard = model / "model.safetensors"
    header = json.loads(shard.read_bytes()[8 : 8 + (length := int.from_bytes(shard.read_bytes()[:8], "little"))])
    start, end = header["model.norm.weight"]["data_offsets"]
    with shard.open("r+b") as file:
        file.seek(8 + length + start)
        file.write(b"\x00\x40" * ((end - start) // 2))
    processes("ray::Rank")[0].kill()
    assert site.next_replica().kept_stages == []
    assert site.ask() != site.answers
    site.answers = site.ask()


def test_a_replica_whose_keeper_dies_gives_way_to_one_that_holds_its_cards(site):
    ray.kill(ray.get_actor(read_kept()[0].keeper, NAMESPACE))
    assert (site.next_replica().kept_stages, site.ask()) == ([], site.answers)
    await_free_cards(2)


def test_a_downscale_and_a_shutdown_free_the_cards(site):
    site.change(replicas={"min": 2, "max": 2})
    assert site.next_replica().kept_stages == []
    site.change()
    await_free_cards(2)
    serve.shutdown()
    await_free_cards(4)
