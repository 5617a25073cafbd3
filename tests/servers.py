"""Run the `rigserve` command as a user does, and talk to what it serves."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import psutil

RIGSERVE = [sys.executable, "-m", "rigserve"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_S = 600
ENGINE_CORE = "EngineCore|spawn_main"
"""vLLM's title for that process does not always take."""
TIGHT_JSON = '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}'
"""A random model would write spaces until it ran out of tokens."""

SERVE_LAYOUT = """
import sys
from rich.console import Console
from rigserve.cluster.runtime.local import on_loopback
from rigserve.cluster.host.this_host import sharing_first_card, visible_host
from rigserve.placement.plan import Layout
from rigserve.cli.serve import wait_for_interrupt
from rigserve.embedded import free_port, serving
from rigserve.serve_apps.protocol.service import Service

layout = Layout.model_validate_json(sys.argv[2].replace('"any"', f'"{visible_host().gpu_types[0]}"'))
host = sharing_first_card(visible_host(), layout.ranks).model_copy(update={"memory_utilization": 0.1})
service = Service(served_name="m", model=sys.argv[1], layout=layout, vllm_args=("--kv-cache-memory-bytes=268435456",))
with serving(service, on_loopback(host, False), free_port(0), Console(), True) as url:
    print(f"Serving m at {url}/v1", flush=True)
    wait_for_interrupt()
"""
"""Serves a model in a layout that the planner would not make, with every rank on the first card."""

# The product must set these itself.
_SETTINGS = ("TRITON_INTERPRET", "RAY_USAGE", "RAY_ENABLE", "RAY_AUTH", "VLLM_NO_USAGE", "VLLM_HOST", "DO_NOT", "GLOO_")


def as_ampere_env(folder):
    """Return the variables under which every Python process takes a Hopper card for an sm_80 one."""
    (site := folder / "site").mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text("from rigserve.bench.ampere import run_as_ampere\nrun_as_ampere()\n")
    return {"PYTHONPATH": os.pathsep.join([str(site), users_env().get("PYTHONPATH", "")])}


def users_env(**changes):
    return {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)} | changes


def rigserve(*args, timeout=300, **env):
    command = [*RIGSERVE, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=users_env(**env))


def wait_for(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.2)
    return result


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


class Api:
    def __init__(self, url, key="none"):
        self.url = url
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=120, headers={"x-api-key": key})
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=300)

    @property
    def model(self):
        return self.client.models.list().data[0].id

    def greedy(self, prompt, count, **options):
        """The tokens that follow `prompt`, and the choice that holds them."""
        extras = {"ignore_eos": True, "return_token_ids": True} | options.pop("extra_body", {})
        reply = self.client.completions.create(
            model=self.model, prompt=prompt, max_tokens=count, temperature=0, extra_body=extras, **options
        )
        return reply.choices[0].token_ids, reply.choices[0]

    def teacher_forced(self, tokens):
        """For each token but the first: its log-probability, and that of the likeliest token in its place."""
        places = self.greedy(tokens, 1, extra_body={"prompt_logprobs": 1})[1].prompt_logprobs[1:]
        given = [place[str(token)]["logprob"] for token, place in zip(tokens[1:], places, strict=True)]
        return given, [max(entry["logprob"] for entry in place.values()) for place in places]

    def shortfalls(self, given, answer):
        """How much less likely this engine finds each token of the answer than its own first choice."""
        chosen, best = self.teacher_forced(given + answer)
        return [top - own for own, top in zip(chosen[-len(answer) :], best[-len(answer) :], strict=True)]

    def metric(self, name):
        page = self.http.get("/metrics").raise_for_status().text
        values = re.findall(rf"^{re.escape(name)}(?:{{.*}})? (\S+)$", page, re.MULTILINE)
        assert values, f"/metrics has no {name}"
        return sum(map(float, values))


class Server:
    """`rigserve serve`, begun at once. `api` waits for it, so several can load together."""

    def __init__(self, *args, program=(*RIGSERVE, "serve", "--port", "0"), **env):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self._api = None
        env["RAY_DEDUP_LOGS"] = "0"  # Ray would hold back a rank's line that is like another rank's.
        with self._log.open("w") as log:
            command = [*program, *map(str, args)]
            self.process = psutil.Popen(command, stdout=log, stderr=log, env=users_env(**env), start_new_session=True)

    @property
    def output(self):
        return self._log.read_text()

    @property
    def api(self):
        def announced():
            assert self.process.poll() is None, self.output[-6000:]
            return re.search(r"^Serving .* at (https?://\S+)/v1", self.output, re.MULTILINE)

        self._api = self._api or Api(wait_for(announced, START_S, "the server")[1])
        return self._api

    @property
    def processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def kill_rank(self):
        """Kill the last rank, and return once the next replica serves."""
        ranks = [each for each in running(self.processes) if "ray::Rank" in " ".join(each.cmdline())]
        ranks[-1].kill()
        for healthy in (False, True):
            wait_for(lambda want=healthy: self.api.http.get("/health").is_success == want, START_S, "a restart")

    def ranks_that_took_weights(self):
        """This needs `--verbose`."""
        return sorted(map(int, re.findall(r"Rank (\d+) took [\d.]+ MB of weights", self.output)))

    def interrupt(self):
        """Ctrl-C, which a terminal sends to the whole group."""
        os.killpg(self.process.pid, signal.SIGINT)
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process.poll() is None:
            self.interrupt()
        print(self.output)
        self._folder.cleanup()
