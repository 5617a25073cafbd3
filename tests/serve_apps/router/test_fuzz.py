"""These tests send odd requests beside a steady stream, and check that each harms only itself."""

import json
import os
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import httpx
import pytest

from tests.servers import Server, wait_for

pytestmark = pytest.mark.engine

JSON = {"content-type": "application/json"}
STEADY_TOKENS = 40
ANSWER_S = 600
"""An answer with a huge `max_tokens` fills the context, which takes minutes on a busy CPU engine."""
SERVER_ERROR = re.compile(r'"code": ?5\d\d|server_error|api_error|internal_error|InternalServerError')


def replicas(api, model):
    return next(each for each in api.http.get("/status.json").json()["models"] if each["name"] == model)


@contextmanager
def beside_a_steady_stream(api, model):
    """Stream whole answers while the block runs. Then require the same replica as before, with nothing counted."""

    def stream():
        ask = {"model": model, "prompt": "x", "max_tokens": STEADY_TOKENS, "temperature": 0, "stream": True}
        while True:
            chunks = list(
                api.client.completions.create(**ask, extra_body={"ignore_eos": True, "return_token_ids": True})
            )
            assert sum(len(chunk.choices[0].token_ids) for chunk in chunks) == STEADY_TOKENS
            if done.is_set():
                return

    def load():
        status = replicas(api, model)
        return status["queued"], [(each["name"], each["sequences"], each["in_engine"]) for each in status["replicas"]]

    done, idle = threading.Event(), (0, [(name, 0, 0) for name, *_ in load()[1]])
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream)
        try:
            yield
        finally:
            done.set()
        streaming.result()
    wait_for(lambda: load() == idle, 30, "the same replica, with no request left")


def send(api, path, body):
    return api.http.post(path, content=json.dumps(body), headers=JSON, timeout=ANSWER_S)


def fault_in(reply):
    """Return what is wrong with a reply, if it is neither a whole answer nor a clear refusal."""
    if reply.status_code != 200:
        clear = 400 <= reply.status_code < 500 and reply.json()["error"]["message"]
        return None if clear else f"{reply.status_code} {reply.text[:300]}"
    if not reply.headers["content-type"].startswith("text/event-stream"):
        return None if reply.json() else "an empty answer"
    events = [line for line in reply.text.split("\n") if line.startswith("data: ")]
    if failure := next((each for each in events if '"error"' in each and SERVER_ERROR.search(each)), None):
        return failure[:300]
    ended = re.search(r'\[DONE\]|"message_stop"|"response\.(completed|incomplete)"|"error"', events[-1])
    return None if ended else f"the stream stops at {events[-1][:300]}"


def fuzz(api, model, count, clients):
    from tests.serve_apps.router.fuzz_requests import requests

    def attempt(request):
        try:
            reply = send(api, *request)
        except httpx.HTTPError as error:
            return "none", repr(error)
        return reply.status_code, fault_in(reply)

    made = list(islice(requests(int(os.environ.get("FUZZ_SEED", 0)), model), count))
    with beside_a_steady_stream(api, model), ThreadPoolExecutor(clients) as pool:
        outcomes = list(pool.map(attempt, made))
        statuses = Counter(status for status, _ in outcomes)
        print(f"{count} requests, by status: {dict(statuses)}")
        faults = [
            f"{fault}\n  for {path} { {name: repr(value)[:200] for name, value in body.items()} }"
            for (path, body), (_, fault) in zip(made, outcomes, strict=True)
            if fault
        ]
        assert not faults, "\n".join(faults[:60])
    assert min(statuses[200], statuses[400]) > count // 5


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": content}}}


DEEP = {"type": "string", "pattern": "(" * 30_000 + "a" + ")" * 30_000}
CHAIN = {"$ref": "#/$defs/0", "$defs": {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(10_000)} | {"10000": {}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}, "strict": True}}
HARMFUL = [
    ({"logit_bias": {f"{id:04}": 1 for id in range(2000)}}, "logit_bias.*1,024"),
    ({"allowed_token_ids": [1] * 2000}, "allowed_token_ids.*1,024"),
    ({"stop_token_ids": list(range(128)), "min_tokens": 1}, "stop_token_ids.*128"),
    ({"stop": ["\ud800"]}, "surrogate"),
    ({"top_k": 2**70, "temperature": 1}, "64 bits"),
    ({"vllm_xargs": {"kv_transfer_params": "a"}}, "not offered"),
    (schema(DEEP), "nests too deeply"),
    ({"response_format": {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": DEEP}}}, "nests"),
    (schema(DEEP) | {"tools": [TOOL], "tool_choice": "auto"}, "grammar or schema"),
    (schema(CHAIN), "grammar or schema"),
    (schema({"$ref": "#"}), "no text can match"),
    ({"structured_outputs": {"grammar": 'root ::= root "a"'}}, "no text can match"),
    ({"structured_outputs": {"regex": "b"}, "allowed_token_ids": [1], "messages": [{"role": "user", "content": "x"}],
      "chat_template_kwargs": {"enable_thinking": False}}, "ended the answer"),
    ({"messages": [{}] * 5000}, "The body is refused: messages.0"),
]  # fmt: skip


def test_each_request_that_would_stop_or_stall_a_replica_gets_400_and_its_limit(site):
    from tests.serve_apps.router.deployed import SOLO, body_for

    with beside_a_steady_stream(site, SOLO):
        for fields, message in HARMFUL:
            reply = send(site, "/v1/chat/completions", body_for("/v1/chat/completions", "Hi", tokens=4) | fields)
            assert reply.status_code == 400, (list(fields), reply.text[:300])
            assert re.search(message, reply.json()["error"]["message"])


def test_a_short_fuzz(site):
    from tests.serve_apps.router.deployed import SOLO

    fuzz(site, SOLO, count=100, clients=2)


@pytest.mark.long
@pytest.mark.alone
@pytest.mark.timeout(3600)
def test_a_long_fuzz_on_two_stages_with_pipespec(tmp_path):
    from rigserve.checkpoint.sample.model import write_sample

    write_sample(tmp_path / "glm", layers=2, real_attention=False, seed=0)
    flags = ["--layers", "1,1", "--pipespec", "--context", 1024, "--served-name", "glm"]
    with Server(tmp_path / "glm", *flags, CUDA_VISIBLE_DEVICES="") as server:
        fuzz(server.api, "glm", count=int(os.environ.get("FUZZ_REQUESTS", 5200)), clients=6)
        assert server.api.metric("rigserve_pipespec_chunks_total") > 0
