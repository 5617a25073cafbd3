"""Tests the merging of the replicas' Prometheus pages."""

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from rigserve.serve_apps.router.monitoring.merging import join_metrics


def page(tokens):
    registry = CollectorRegistry()
    Counter("vllm:tokens", "Tokens.", ["model_name"], registry=registry).labels('a "b"\n').inc(tokens)
    Histogram("vllm:wait_seconds", "Waits.", registry=registry).observe(1)
    return generate_latest(registry).decode()


def test_replicas_share_one_family_and_differ_by_label():
    text = join_metrics({"one": page(3), "two": page(4)}).decode()
    families = list(text_string_to_metric_families(text))
    assert len(families) == len({family.name for family in families})
    samples = {(s.name, s.labels.get("replica")): s for family in families for s in family.samples}
    assert samples["rigserve_replicas", None].value == 2
    assert [samples["vllm:tokens_total", replica].value for replica in ("one", "two")] == [3, 4]
    assert samples["vllm:tokens_total", "one"].labels["model_name"] == 'a "b"\n'
    assert samples["vllm:wait_seconds_count", "two"].value == 1
