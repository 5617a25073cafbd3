"""Tests API keys on a running router."""

import socket
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.serve_apps.router.deployed import AGENT, KEYS, METERED, PATHS, WEB, body_for
from tests.servers import wait_for

pytestmark = pytest.mark.engine

COMPLETE = "/v1/completions"
SHORT = body_for(COMPLETE, "x", tokens=1)


def test_only_health_answers_without_a_key_and_either_header_carries_one(site):
    with httpx.Client(base_url=site.url, trust_env=False) as bare:
        assert bare.get("/health").status_code == 200
        for headers in ({}, {"authorization": "Bearer secret-wrong"}, {"x-api-key": AGENT[:-1]}):
            replies = [bare.post(path, json=SHORT, headers=headers) for path in (*PATHS, "/tokenize")]
            replies += [
                bare.get(path, headers=headers) for path in ("/v1/models", "/metrics", "/status", "/status.json")
            ]
            assert {reply.status_code for reply in replies} == {401}
        for headers in ({"authorization": f"bearer {AGENT}"}, {"x-api-key": AGENT}):
            assert bare.post(COMPLETE, json=SHORT, headers=headers).status_code == 200


def test_the_key_file_reloads_and_a_broken_one_keeps_the_keys(site):
    def status(key):
        return site.post(COMPLETE, SHORT, key).status_code

    site.key_file.write_text(yaml.safe_dump({"keys": [*KEYS, {"name": "new", "key": "secret-new"}]}))
    wait_for(lambda: status("secret-new") == 200, 10, "the new key")
    site.key_file.write_text("keys: [secret-misplaced")
    wait_for(lambda: site.total("rigserve_key_file_valid") == 0, 10, "the fault to show")
    assert status("secret-new") == 200
    site.key_file.write_text(yaml.safe_dump({"keys": KEYS}))
    wait_for(lambda: status("secret-new") == 401, 10, "the key to go")


def test_a_key_over_its_rate_gets_429_and_others_do_not(site):
    assert site.post(COMPLETE, body_for(COMPLETE, "q" * 300, tokens=1), METERED).status_code == 200
    refused = site.post(COMPLETE, SHORT, METERED)
    assert (refused.status_code, 100 < int(refused.headers["retry-after"]) <= 121) == (429, True)
    assert site.post(COMPLETE, SHORT).status_code == 200


@pytest.mark.parametrize("path", PATHS)
def test_keys_do_not_share_a_prefix_cache(site, path):
    def hits(key):
        before = site.total("vllm:prefix_cache_hits_total")
        site.post(path, body_for(path, f"{path} is private. " * 12, tokens=1), key).raise_for_status()
        return site.total("vllm:prefix_cache_hits_total") - before

    assert [hits(key) > 0 for key in (AGENT, WEB, AGENT)] == [False, False, True]


def test_no_other_port_of_the_service_reaches_an_engine(site):
    replica = site.process_of(site.status()["replicas"][0]["name"])
    own = {each.laddr.port for each in replica.net_connections() if each.status == "LISTEN"}
    assert own
    assert not any("ProxyActor" in " ".join(process.cmdline()) for process in site.server.processes)
    for port in own:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 2) as client:
            client.sendall(b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n")
            assert not client.recv(64).startswith(b"HTTP/1.1 200")


def test_no_key_is_in_a_log_or_a_metric(site):
    texts = [path.read_text(errors="replace") for path in site.logs.rglob("*") if path.is_file()]
    assert len(texts) > 20
    assert not any("secret-" in text for text in (*texts, site.server.output, site.http.get("/metrics").text))
