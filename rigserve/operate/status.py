"""Report what runs on the cluster. The status comes from Ray, so it needs no key and works while the API is down."""

import asyncio
from collections.abc import Iterator
from typing import Any

from ray import serve
from rich.console import RenderableType
from rich.text import Text

from rigserve.cluster.checks.preflight import preflight_here
from rigserve.cluster.runtime.survey import ask_each, roll_call
from rigserve.cluster.runtime.weights import FETCHING
from rigserve.cluster.state.notices import read_downloads, read_urls
from rigserve.cluster.state.progress import read_progress
from rigserve.cluster.state.replicas import read_records
from rigserve.report.rows import tabulate
from rigserve.serve_apps.replica.start_summary import start_summary
from rigserve.serve_apps.router.queueing.sensors import Sensors


def read_status() -> dict[str, Any]:
    """Return the data that `rigserve status --json` prints."""
    (nodes, left_out), progress, (live, crashed) = roll_call(), read_progress(), read_records()
    checks = ask_each(preflight_here, {node.host.name: (node,) for node in nodes}, 20)
    readings = {(card.host, card.gpu): card.readings for card in asyncio.run(Sensors().read())}
    replicas = []
    for record in live:
        loading = progress.get(record.name)
        state = "failing" if record.failure else "serving" if record.serving else "loading"
        fields = record.model_dump(exclude={"config", "group", "serving", "rdma", "claimed_s"})
        replicas.append(
            fields | {"state": state, "phase": loading and loading.phase, "ranks": loading.ranks if loading else {}}
        )
    held = {record.name for record in (*live, *crashed)}
    waiting = (each.failure.message if each.failure else each.phase for n, each in progress.items() if n not in held)
    applications = serve.status().applications
    starting = {name: each.phase for name, each in progress.items() if not each.failure}
    return {
        "applications": {name: each.status.value for name, each in applications.items()},
        "messages": [each.message for each in applications.values() if each.message],
        "urls": {name: url for name, url in read_urls().items() if name in applications},
        "starting": starting,
        "failures": {name: each.failure.message for name, each in progress.items() if each.failure},
        "downloads": read_downloads() if FETCHING in starting.values() else {},
        "replicas": replicas,
        "waiting": list(dict.fromkeys(waiting)),
        "crashes": [record.cause for record in crashed],
        "left_out": left_out,
        "cards": [
            {"host": name, "gpu": gpu, "card": card, **readings.get((name, gpu), {})}
            | {
                "barred": (checks[name].barred.get(gpu) or checks[name].unusable)
                if name in checks
                else checks.errors[name]
            }
            for name, node in ((node.host.name, node) for node in nodes)
            for gpu, card in enumerate(node.host.gpu_types)
        ],
    }


def _reading(card: dict[str, Any], name: str, scale: float = 1) -> str:
    return f"{card[name] * scale:.0f}" if name in card else "-"


def status_report(status: dict[str, Any]) -> Iterator[RenderableType]:
    """Render the result of `read_status` for a terminal."""
    yield Text(
        ", ".join(f"{name} is {state}" for name, state in status["applications"].items()) or "Nothing is deployed"
    )
    yield from (Text(f"The API is at {url}/v1") for url in status["urls"].values())
    for replica in status["replicas"]:
        load = f"{replica['requests']} request(s), {replica['kv_use']:.0%} of the KV cache"
        title = f"\n{replica['model']}, replica {replica['name']}: {replica['state']}, context {replica['context']:,}"
        title += f", DCP{replica['dcp']}" if replica["dcp"] > 1 else ""
        detail = load if replica["state"] == "serving" else replica["phase"]
        yield Text(f"{title}, {detail}" if detail else title, "bold")
        rows: list[tuple[object, ...]] = []
        for index, stage in enumerate(replica["stages"]):
            ranks = range(index * len(stage["gpus"]), (index + 1) * len(stage["gpus"]))
            phases = dict.fromkeys(replica["ranks"].get(rank, "") for rank in ranks)
            rows.append((index, stage["host"], ",".join(map(str, stage["gpus"])), stage["layers"], ", ".join(phases)))
        yield tabulate(("Stage", "Host", "GPUs", "Layers", "Loading"), rows)
        if replica["start_s"]:
            kernels = [stage["kernels"] for stage in replica["stages"]]
            yield from map(Text, start_summary(kernels, replica["start_s"], replica["kept_stages"]))
        yield from map(Text, filter(None, [replica["failure"], *replica["notes"]]))
    yield from (Text(f"\nA replica is not loading yet: {reason}") for reason in status["waiting"])
    yield from (Text(f"Host {host}: {line}") for host, line in status["downloads"].items())
    yield from (Text(f"Crashed: {cause}") for cause in status["crashes"])
    yield Text()
    shown = {"temperature_celsius": 1, "power_watts": 1, "utilization_ratio": 100, "memory_used_bytes": 2**-30}
    yield tabulate(
        ("Host", "GPU", "Card", "°C", "W", "Busy, %", "GiB used"),
        [(c["host"], c["gpu"], c["card"], *(_reading(c, *each) for each in shown.items())) for c in status["cards"]],
    )
    reasons = [*((card["host"], card["barred"]) for card in status["cards"]), *status["left_out"].items()]
    yield from (Text(f"Host {host}: {reason}") for host, reason in dict.fromkeys(reasons) if reason)
