"""Serves two models on real engines behind one router: `SOLO` has one replica, and `TWINS` has two.

Run as a program, this file is the server. Tests use `Site` as its client.
"""

import json
import re
import socket
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import anthropic
import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import ENGINE_CORE, Api, wait_for

SOLO, TWINS = "solo", "twins <b>2</b>"
MAX_SEQS, MAX_QUEUED, CONTEXT, HEARTBEAT_S = 2, 24, 8192, 2
APP_PORT = 18_765
KEYS = [
    {"name": "agent", "key": "secret-agent", "priority": 1},
    {"name": "<img src=x>", "key": "secret-web", "priority": -1},
    {"name": "metered", "key": "secret-metered", "tokens_per_minute": 100},
    {"name": "heavy", "key": "secret-heavy"},
    {"name": "light", "key": "secret-light"},
]
AGENT, WEB, METERED, HEAVY, LIGHT = (entry["key"] for entry in KEYS)
PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


def body_for(path, text, model=SOLO, tokens=CONTEXT // 2, **more):
    messages = [{"role": "user", "content": text}]
    own = {
        "/v1/completions": {"prompt": text, "max_tokens": tokens},
        "/v1/responses": {"input": messages, "max_output_tokens": tokens},
    }
    return {"model": model, **own.get(path, {"messages": messages, "max_tokens": tokens}), **more}


class Site(Api):
    def __init__(self, server, key_file):
        super().__init__(server.api.url, AGENT)
        self.server, self.key_file, self.port = server, key_file, httpx.URL(self.url).port
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=AGENT, max_retries=0, timeout=120)

    def post(self, path, body, key=AGENT, **options):
        return self.http.post(path, json=body, headers={"x-api-key": key}, **options)

    def begin(self, path, body, key=AGENT):
        """Send a request on a bare socket, and return the socket for the caller to read or close."""
        data, client = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port), 60)
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nX-Api-Key: {key}\r\nContent-Type: application/json\r\n"
        client.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return client

    def status(self, model=SOLO):
        return next(each for each in self.http.get("/status.json").json()["models"] if each["name"] == model)

    def load(self, model=SOLO):
        """Return how many requests are in the queue, given to replicas, and in their engines."""
        status = self.status(model)
        return status["queued"], *(sum(each[key] for each in status["replicas"]) for key in ("sequences", "in_engine"))

    def await_load(self, *wanted, model=SOLO, seconds=30):
        wait_for(lambda: self.load(model) == wanted, seconds, f"a load of {wanted}")

    def total(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    @property
    def logs(self):
        store = next(child for child in self.server.process.children() if child.name() == "gcs_server")
        return next(Path(file.path).parent for file in store.open_files() if "/logs/" in file.path)

    def process_of(self, replica):
        text = next(self.logs.glob("serve/controller_*.log")).read_text()
        return psutil.Process(int(re.search(rf"'{replica}'.*PID: (\d+)", text)[1]))

    @contextmanager
    def stalled(self, model=SOLO):
        """Suspend the engines so that they take no step, as during a long prefill."""
        replicas = [self.process_of(each["name"]) for each in self.status(model)["replicas"]]
        children = [child for each in replicas for child in each.children()]
        cores = [child for child in children if re.search(ENGINE_CORE, " ".join(child.cmdline()))]
        assert len(cores) == len(replicas)
        for core in cores:
            core.suspend()
        try:
            yield
        finally:
            for core in cores:
                with suppress(psutil.NoSuchProcess):
                    core.resume()


def serve(model, key_file):
    from rich.console import Console

    from rigserve.cli.serve import wait_for_interrupt
    from rigserve.cluster.runtime.local import on_loopback
    from rigserve.embedded import free_port, serving
    from rigserve.placement.hardware.logical import logical_host
    from rigserve.placement.plan import Layout, Stage
    from rigserve.serve_apps.protocol.service import Service

    # On a busy CPU, a prefill step of the usual size can outlast the health check.
    sizes = {"context": CONTEXT, "max_seqs": MAX_SEQS, "max_batched_tokens": 512}
    layout = Layout(tp=1, stages=[Stage(gpu="cpu", layers=1)], mtp=2, **sizes)
    flags = ["--middleware=tests.serve_apps.router.parrot.Faults", f"--num-gpu-blocks-override={CONTEXT // 64 + 12}"]
    common = {"model": model, "layout": layout, "vllm_args": flags}
    twins = common | {"served_name": TWINS, "replicas": {"min": 2, "max": 2}}
    router = {"key_file": key_file, "separate_caches": True, "max_queued": MAX_QUEUED, "heartbeat_s": HEARTBEAT_S}
    router |= {"store_responses": "8MB", "allow_origin": [f"http://localhost:{APP_PORT}"]}
    service = Service(served_name=SOLO, aliases=["claude-*", "opus"], **common, router=router, more_models=[twins])
    host = logical_host("desk", 3).model_copy(update={"uuids": tuple(f"GPU-{bus:08x}" for bus in range(3))})
    with serving(service, on_loopback(host, True), free_port(0), Console(), True) as url, suppress(KeyboardInterrupt):
        print(f"Serving two models at {url}/v1", flush=True)
        wait_for_interrupt()


if __name__ == "__main__":
    serve(*sys.argv[1:])
