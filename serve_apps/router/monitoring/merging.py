"""Merges the router's Prometheus metrics and those of every replica into one page."""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families


def join_metrics(pages: Mapping[str, str], own: Iterable[Metric] = ()) -> bytes:
    """Merge `own` with `pages`, which maps each replica's name to its text. The name becomes the label `replica`."""
    count = GaugeMetricFamily("rigserve_replicas", "Replicas that answered this scrape.", len(pages))
    families: dict[str, Metric] = {family.name: family for family in (count, *own)}
    for replica, page in pages.items():
        for family in text_string_to_metric_families(page):
            joined = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            joined.samples += [
                sample._replace(labels=sample.labels | {"replica": replica}) for sample in family.samples
            ]
    return generate_latest(SimpleNamespace(collect=families.values))
