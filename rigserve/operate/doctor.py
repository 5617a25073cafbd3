"""Run the checks of `rigserve doctor`, on this host or on every host of the cluster."""

import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from rigserve.cluster.checks.findings import Finding, each_or_ok
from rigserve.cluster.checks.peer_settings import peer_settings
from rigserve.cluster.checks.preflight import INFINIBAND, Preflight, preflight, version_differences
from rigserve.cluster.checks.self_checks import LIMIT_S, SelfCheck, distinct_cards, peer_checks
from rigserve.cluster.host.node import Node
from rigserve.cluster.host.quarantine import open_quarantine
from rigserve.cluster.runtime.local import on_loopback
from rigserve.common.errors import UserError
from rigserve.placement.launch.settings import DEFAULT_ENV, HostSettings, Launch
from rigserve.placement.models.headers import read_entries
from rigserve.placement.models.shards import read_index
from rigserve.placement.plan import Assignment, Layout, Plan, Stage, StagePlacement

_CONNECT_S = 5
_LISTEN_S = 15
"""The RDMA check waits this long for traffic. Even an idle replica sends a probe through its stages every 10 s."""


def _weights(model_path: str | None) -> Finding:
    if not model_path:
        return Finding("weights", "skipped", "the rig file gives no `model_path`")
    try:
        folder = Path(model_path).expanduser()
        if not (folder / "config.json").is_file():
            raise UserError(f"{folder} has no config.json")
        shards = set(read_index(folder).values())
        if not (here := [shard for shard in shards if (folder / shard).exists()]):
            raise UserError(f"{folder} holds no weights")
        for shard in here:
            read_entries(folder / shard)
    except (OSError, RuntimeError) as error:  # RuntimeError means that `~name` has no home folder.
        return Finding(
            "weights", "fail", f"cannot read {model_path}: {error}. Correct `model_path`, or its permissions"
        )
    except UserError as error:
        return Finding("weights", "fail", f"{error}. `rigserve checkpoint shards` lists what this host needs")
    return Finding("weights", "ok", f"{len(here)} of {len(shards)} shards are here, and whole")


def examine(node: Node, quick: bool) -> Preflight:
    """Check this host, which `node` describes. `quick` leaves out the slow checks, which run on the cards."""
    report, host = preflight(node), node.host
    report.findings.append(_weights(host.model_path))
    if report.unusable:
        return report
    cards = {} if node.on_cpu else distinct_cards(range(len(host.uuids)), host.uuids)
    if cards:
        with open_quarantine() as record:
            report.findings.extend(peer_settings([record.place_of(uuid) for uuid in cards.values()], bool(host.p2p)))
    if quick:
        return report
    cards = {gpu: uuid for gpu, uuid in cards.items() if gpu not in report.barred}
    checks = [SelfCheck("kernels", cards, {"gpus": list(cards)}), SelfCheck("pynccl", cards)]
    if host.p2p and len(cards) > 1:
        checks += peer_checks(_in_pairs(node, cards))
    else:
        report.findings.append(Finding("peers", "skipped", "this host does not use P2P"))
    report.findings.extend(finding for check in checks for finding in check.run(DEFAULT_ENV | host.env))
    return report


def _in_pairs(node: Node, cards: dict[int, str]) -> Launch:
    """Make up a launch for the peer checks, since the doctor has no plan.

    Each pair of neighbouring cards becomes a stage. With an odd number of cards, each card becomes one.
    """
    tp, host = 1 if len(cards) % 2 else 2, on_loopback(node.host, node.on_cpu).host
    groups = [list(cards)[first : first + tp] for first in range(0, len(cards), tp)]
    placements = [
        StagePlacement(host=host.name, gpus=gpus, uuids=[cards[gpu] for gpu in gpus], link="SYS") for gpus in groups
    ]
    layout = Layout(tp=tp, stages=(Stage(gpu="any", layers=1, all_reduce="custom"),) * len(placements), context=1)
    plan = Plan(layout=layout, assignment=Assignment(placements=placements))
    return Launch(plan=plan, host_settings={host.name: HostSettings.of(host, "")}, on_cpu=False)


def _unreachable(others: Mapping[str, tuple[str, int]]) -> Iterator[str]:
    for name, address in others.items():
        try:
            socket.create_connection(address, _CONNECT_S).close()
        except OSError as error:
            yield f"host {name} cannot be reached ({error}). Check its `address`, the cable and the firewall"


def rdma(expected: bool, spanning: bool, listen_s: float = _LISTEN_S, root: Path = INFINIBAND) -> Finding:
    """Check that RDMA works if it is `expected`, and that it carries data if a replica is `spanning` hosts.

    NCCL falls back to TCP silently, so only a port's counters show that RDMA is in use.
    """
    if not expected:
        return Finding("rdma", "skipped", "no deployment or rig file asks for it")
    ports = [port for port in root.glob("*/ports/*") if "ACTIVE" in (port / "state").read_text()]
    if not ports:
        return Finding("rdma", "fail", "no RDMA port is active. Check the cable and the driver, or set `rdma: false`")
    if not spanning:
        return Finding("rdma", "skipped", "a port is active; its use shows only while a replica spans hosts")

    def traffic() -> int:
        return sum(int((port / f"counters/port_{way}_data").read_text()) for port in ports for way in ("xmit", "rcv"))

    before, deadline = traffic(), time.monotonic() + listen_s
    while traffic() == before:
        if time.monotonic() > deadline:
            advice = "Install libibverbs, lift the memlock limit, and set NCCL_IB_HCA in the host's `env`"
            return Finding("rdma", "fail", f"a replica spans hosts and no RDMA port carries data. {advice}")
        time.sleep(0.5)
    return Finding("rdma", "ok", "a port carries data")


def _examine_member(quick: bool, others: Mapping[str, tuple[str, int]], uses_rdma: bool, spanning: bool) -> Preflight:
    report = examine(Node.here(), quick)
    if others:
        report.findings.extend(each_or_ok("network", "fail", _unreachable(others), f"reaches {', '.join(others)}"))
        report.findings.append(rdma(uses_rdma, spanning and not quick))
    return report


def examine_cluster(quick: bool, wanted: list[str], uses_rdma: bool) -> dict[str, list[Finding]]:
    """Check every joined host, and return the findings by host name. `wanted` names those that should have joined."""
    import ray

    from rigserve.cluster.runtime.survey import ask_each, roll_call
    from rigserve.cluster.state.replicas import read_records

    (nodes, left_out), ports = roll_call(), {each["NodeID"]: each["NodeManagerPort"] for each in ray.nodes()}
    serving = [record for record in read_records()[0] if record.serving]
    spans = [hosts for record in serving if len(hosts := {stage["host"] for stage in record.stages}) > 1]
    uses_rdma = uses_rdma or any(record.rdma for record in serving)
    asked = {}
    for node in nodes:
        others = {each.host.name: (str(each.host.address), ports[each.id]) for each in nodes if each != node}
        asked[node.host.name] = (node, quick, others, uses_rdma, any(node.host.name in hosts for hosts in spans))
    reports = ask_each(_examine_member, asked, 60 if quick else 4 * LIMIT_S + 60)

    found = {name: [Finding("host", "fail", "it has not joined. Run `ray up`, or start its unit")] for name in wanted}
    found |= {name: [Finding("host", "fail", reason)] for name, reason in (left_out | reports.errors).items()}
    for name, report in reports.items():
        first = min(reports)
        differences = version_differences(reports[first].versions, report.versions)
        problems = [f"it has {differences}, as on host {first}. Run `ray up` again"] * bool(differences)
        found[name] = [*report.findings, *each_or_ok("versions", "fail", problems, versions_text(report))]
    return found


def versions_text(report: Preflight) -> str:
    return ", ".join(f"{name} {report.versions.get(name)}" for name in ("rigserve", "vllm", "ray", "torch"))
