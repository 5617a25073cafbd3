"""`rigserve serve` with a real model as a two-stage pipeline. The tests share one server, and the last stops it."""

import re
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from rigserve.models import fetch_model
from rigserve.serve_apps.router.requests.bodies import MAX_BODY_BYTES
from tests.oracle import Oracle
from tests.servers import SMOLLM, Server, running, wait_for

pytestmark = pytest.mark.engine

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

# Loaded by every Python process of the server. It sees an attempt whether or not there is a network to carry it.
WATCHER = """
import os, sys

def note(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        target = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        target = args[0]
    else:
        return
    with open(os.environ["CONTACTS"], "a") as log:
        print(target, file=log)

sys.addaudithook(note)
"""


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("serve")


@pytest.fixture(scope="module")
def server(scratch):
    fetch_model(SMOLLM)
    (scratch / "sitecustomize.py").write_text(WATCHER)
    (scratch / "home").mkdir()
    rig = {"name": "desk", "gpu": "cpu", "topology": "GPU0 GPU1\\nGPU0 X PIX\\nGPU1 PIX X"}
    (scratch / "rig.yaml").write_text(
        "hosts:\n- " + "\n  ".join(f'{key}: "{value}"' for key, value in rig.items()) + "\n  env: {NCCL_DEBUG: WARN}"
    )
    env = {
        "HOME": str(scratch / "home"),
        "HF_HUB_CACHE": constants.HF_HUB_CACHE,
        "HF_HUB_OFFLINE": "1",
        "PYTHONPATH": str(scratch),
        "CONTACTS": str(scratch / "contacts"),
        "CUDA_VISIBLE_DEVICES": "",
        "SPT_NOENV": "1",  # Or setting a process's title wipes its environment from /proc.
    }
    with Server(SMOLLM, "--rig", scratch / "rig.yaml", "--layers", "17,13", "--", "--max-logprobs", 3, **env) as server:
        yield server


@pytest.fixture(scope="module")
def api(server):
    return server.api


def test_greedy_tokens_are_transformers_streamed_and_not(api):
    folder = fetch_model(SMOLLM)
    tokenizer, oracle = AutoTokenizer.from_pretrained(folder), Oracle(folder)
    for text in ("def fibonacci(n):", "Once upon a time " * 20):
        assert api.greedy(text, 20)[0] == oracle.greedy(tokenizer.encode(text), 20)

    want = oracle.greedy(tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"], 7)
    ask = {
        "model": SMOLLM,
        "messages": QUESTION,
        "max_tokens": 7,
        "temperature": 0,
        "extra_body": {"return_token_ids": True},
    }
    whole = api.client.chat.completions.create(**ask).choices[0]
    chunks = [chunk.choices[0] for chunk in api.client.chat.completions.create(**ask, stream=True)]
    assert whole.token_ids == want
    assert [token for chunk in chunks for token in getattr(chunk, "token_ids", None) or ()] == want
    assert whole.message.content == "".join(chunk.delta.content or "" for chunk in chunks) == tokenizer.decode(want)
    assert "Paris" in whole.message.content


def test_start_up_shows_the_placement_and_its_phases(server, api):
    assert re.search(r"0 +desk +0 .* 0-16.*\n +1 +desk +1 .* 17-29", server.output)
    phases = re.findall(r"^\[ *\d+ s\] (.*)$", server.output, re.MULTILINE)
    lasting = ["starting Ray", "starting the engine", "loading weights", "ready"]
    assert [phase for phase in phases if phase in lasting] == lasting


def test_health_metrics_and_nothing_else_are_served_beside_the_api(api):
    assert api.http.get("/health").status_code == 200
    before = api.metric("vllm:generation_tokens_total")
    api.greedy("Hello", 3)
    assert api.metric("vllm:generation_tokens_total") == before + 3
    assert api.metric("rigserve_replicas") == 1
    assert api.http.get("/version").status_code == 404


def test_further_arguments_reach_vllm_and_a_hosts_environment_its_ranks(server, api):
    with pytest.raises(openai.BadRequestError, match="3"):
        api.greedy("Hello", 1, logprobs=4)
    api.greedy("Hello", 1, logprobs=3)
    ranks = [process for process in server.processes if "ray::Rank" in " ".join(process.cmdline())]
    assert [rank.environ()["NCCL_DEBUG"] for rank in ranks] == ["WARN"] * 2
    assert {rank.environ()["FLASHINFER_NO_DOWNLOAD"] for rank in ranks} == {"1"}


def test_bad_requests_get_errors_and_the_service_goes_on(api):
    as_json = {"content-type": "application/json"}
    assert api.http.post("/v1/completions", content=b'{"prompt": "cut', headers=as_json).status_code == 400
    with pytest.raises(openai.NotFoundError):
        api.client.chat.completions.create(model="another", messages=QUESTION)
    with socket.create_connection(("127.0.0.1", httpx.URL(api.url).port), 30) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {MAX_BODY_BYTES + 1}\r\n\r\n".encode()
        )
        assert client.recv(12) == b"HTTP/1.1 413"
    assert api.greedy("Hello", 1)[0]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_ends_its_request(api, stream):
    ask = {"prompt": "Hello", "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    before = api.metric("vllm:generation_tokens_total")
    with suppress(httpx.ReadTimeout), api.http.stream("POST", "/v1/completions", json=ask, timeout=3) as reply:
        next(reply.iter_lines())
    # An engine reports only when it steps, so a short request follows.
    wait_for(lambda: api.greedy("Hi", 1) and api.metric("vllm:num_requests_running") == 0, 20, "the abort")
    assert before + 1 < api.metric("vllm:generation_tokens_total") < before + 1000


def test_every_port_is_on_loopback(server, api):
    sockets = [each for process in server.processes for each in process.net_connections() if each.status == "LISTEN"]
    assert httpx.URL(api.url).port in {each.laddr.port for each in sockets}
    addresses = {ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in sockets}
    assert all(address.is_loopback for address in addresses), addresses


def test_nothing_calls_out_or_writes_settings_to_the_home_folder(api, scratch):
    contacts = set((scratch / "contacts").read_text().split())
    assert "127.0.0.1" in contacts
    assert contacts <= {"127.0.0.1", "::1", "localhost", "None", socket.gethostname()}
    assert {path.name for path in (scratch / "home").iterdir()} <= {".cache"}


def test_ctrl_c_ends_every_process_and_frees_the_port(server, api):
    processes, port = server.processes, httpx.URL(api.url).port
    mapped = {
        Path(region.path) for process in processes for region in process.memory_maps() if "/dev/shm/psm" in region.path
    }
    assert len(processes) > 10
    assert mapped
    bystander = psutil.Popen(["sleep", "120"])
    with api.http.stream("POST", "/v1/completions", json={"prompt": "Hi", "max_tokens": 4000, "stream": True}):
        assert server.interrupt() == 0
    assert not running(processes)
    assert running([bystander])
    bystander.kill()
    assert not [path for path in mapped if path.exists()]
    assert "Traceback" not in server.output
    socket.create_server(("127.0.0.1", port)).close()
