"""Tests the metrics, the alerts and dashboard that use them, and the status page in a browser."""

import json
import re
import shutil
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from tests.serve_apps.router.deployed import AGENT, APP_PORT, KEYS, MAX_QUEUED, PATHS, SOLO, TWINS, WEB, body_for
from tests.serve_apps.router.parrot import ENDLESS
from tests.servers import rigserve, wait_for

pytestmark = pytest.mark.engine

MONITORING = Path(__file__).parents[3] / "ray_configs/monitoring"
CHAT = PATHS[0]


def test_every_query_and_alert_names_real_metrics_and_labels(site):
    site.post(CHAT, body_for(CHAT, "Hello")).raise_for_status()
    families = text_string_to_metric_families(site.http.get("/metrics").text)
    labels = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    (group,) = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    queries = [(each["expr"], each["legendFormat"]) for panel in panels for each in panel["targets"]]
    queries += [(rule["expr"], rule["annotations"]["summary"]) for rule in group["rules"][1:]]  # The first is on `up`.
    for query, caption in queries:
        names = set(re.findall(r"\b(?:rigserve_|vllm:)\w+", query))
        assert names
        assert names <= labels.keys()
        used = {name for grouped in re.findall(r"by \((.*?)\)", query) for name in grouped.split(", ")}
        used |= {*re.findall(r"\{(\w+)[=!]", query), *re.findall(r"\{\{(?: \$labels\.)?(\w+) ?\}\}", caption)}
        assert all(used <= labels[name] for name in names if "scalar" not in query), query
    assert site.total("rigserve_gpu_temperature_celsius", host="desk", gpu="2") == 88


@pytest.mark.long
def test_validate_reads_the_plan_the_cards_and_the_engines_counters(site, tmp_path):
    assert site.http.get("/provenance.json", headers={"x-api-key": "wrong"}).status_code == 401
    options = ("--only", "provenance,decode,prefill,thermals", "--seconds", 2, "--concurrency", 2, "--contexts", 512)
    done = rigserve("validate", site.url, "--out", tmp_path, "--model", SOLO, *options, RIGSERVE_API_KEYS=AGENT)
    assert done.returncode == 0, done.stdout + done.stderr
    run = {file.stem: json.loads(file.read_text()) for file in tmp_path.glob("*.json")}
    (host,), (decode,), (prefill,) = run["provenance"]["hosts"], run["decode"]["cells"], run["prefill"]["cells"]
    assert (host["versions"]["vllm"], host["driver"], host["power_caps_w"]) == ("0.35.0", "580.65.06", [160] * 3)
    assert (run["provenance"]["deployed"]["plan"]["layout"]["mtp"], len(host["checkpoint_sha256"])) == (2, 64)
    assert 1 <= decode["tokens_per_step"] <= 3
    assert (prefill["server_prompt_tokens"], prefill["flags"]) == (prefill["prompt_tokens"], [])
    assert (run["thermals"]["hottest_celsius"], run["thermals"]["cards"][0]["slowdowns"]) == (88, [])
    assert not re.search(rf"{AGENT}|127\.0\.0\.1|desk|GPU-0|{site.key_file.parent}", json.dumps(run))


def test_the_status_follows_a_prefill_and_says_why_others_wait(site):
    def running():
        return site.status()["replicas"][0]["requests"]

    start = "A prefix to cache. " * 30
    site.post(CHAT, body_for(CHAT, start, tokens=1))
    with site.begin(CHAT, body_for(CHAT, start + "z" * 7000, stream=True)):
        (request,) = wait_for(lambda: [each for each in running() if each["computed"] > each["cached"]], 60, "progress")
        assert (request["phase"], request["cached"]) == ("prefill", 512)
        assert request["computed"] < request["prompt"]
        with site.begin(CHAT, body_for(CHAT, "w" * 7000)):
            wait_for(lambda: [each["reason"] for each in site.status()["waiting"]] == ["kv_cache"], 10, "the reason")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_asks_for_a_key_draws_the_pipeline_and_keeps_names_as_text(site, tmp_path):
    with sync_playwright() as playwright, ExitStack() as stack:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(f"{site.url}/status")
        for key, notice in (("wrong", "not valid"), (AGENT, "Updated")):
            expect(page.locator("#models")).to_be_empty()
            page.get_by_label("API key").fill(key)
            page.get_by_role("button").click()
            expect(page.get_by_role("status")).to_contain_text(notice, timeout=20_000)

        for _ in range(3):
            stack.enter_context(site.begin(CHAT, body_for(CHAT, ENDLESS), WEB))
        solo = page.locator("article").first
        for text in (f"1 of {MAX_QUEUED}", "2 of 2", "88 °C", "desk · cpu", "KV cache", KEYS[1]["name"]):
            expect(solo).to_contain_text(text, timeout=20_000)
        expect(solo.locator(".stage")).to_contain_text(re.compile(r"Load[1-9]\d+%"), timeout=20_000)
        expect(solo.locator(".waiting")).to_contain_text(f"{KEYS[1]['name']}")
        expect(solo.locator(".waiting")).to_contain_text("Every sequence is in use.")
        expect(solo.locator(".requests tr").last).to_contain_text(re.compile(r"req_\w+<img src=x>\d+decode"))
        expect(solo.locator(".speed")).to_contain_text("The plan predicts")
        expect(page.locator("h2").last).to_have_text(TWINS)
        expect(page.locator("img, b")).to_have_count(0)
        page.screenshot(path=tmp_path / "status.png", full_page=True)

        # A page of the allowed origin can call the API, and the same page under another name cannot.
        app = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", APP_PORT), BaseHTTPRequestHandler))
        threading.Thread(target=app.serve_forever, daemon=True).start()
        stack.callback(app.shutdown)
        fetch = """([url, key]) => fetch(url, {headers: {"x-api-key": key}})
            .then((reply) => reply.headers.get("x-request-id").slice(0, 4), () => "blocked")"""
        other = page.context.browser.new_page()
        for host, outcome in [("localhost", "req_"), ("127.0.0.1", "blocked")]:
            other.goto(f"http://{host}:{APP_PORT}")
            assert other.evaluate(fetch, [f"{site.url}/v1/models", AGENT]) == outcome
    assert set(asked) == {f"{site.url}/status", f"{site.url}/status.json"}
