"""Finds the hosts that can run a replica, and builds the `Launch` that gives each rank its host's settings."""

import time
from collections.abc import Callable
from ipaddress import ip_address
from typing import NamedTuple

from rigserve.cluster.checks.preflight import preflight_here, version_differences
from rigserve.cluster.host.installed import versions
from rigserve.cluster.host.node import Node
from rigserve.cluster.runtime.claim import Claim
from rigserve.cluster.runtime.free_cards import free_cards
from rigserve.cluster.runtime.survey import ask_each, model_problems, roll_call
from rigserve.cluster.state.replicas import read_records
from rigserve.common.errors import PlacementError, UserError
from rigserve.placement.hardware.assign import assign, replicas_that_fit
from rigserve.placement.hardware.rig import Host
from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.plan import Layout
from rigserve.serve_apps.protocol.service import Model

JOIN_LIMIT_S, _JOIN_POLL_S = 3600, 2


class Survey(NamedTuple):
    nodes: list[Node]
    """These nodes have or can fetch the model, run the same versions as this one, and passed their preflight checks."""
    faults: list[str]
    """Each sentence says why a host or a card cannot be used."""
    warnings: list[str]
    unfetched: frozenset[str] = frozenset()
    """These hosts would have to fetch the model first."""

    @property
    def hosts_and_gpus(self) -> tuple[list[Host], dict[str, list[int]]]:
        """Return the hosts and their usable GPUs by host name, as `assign` takes them."""
        return [node.host for node in self.nodes], {node.host.name: node.usable_gpus for node in self.nodes}

    def without(self, reasons: dict[str, str]) -> "Survey":
        """Leave out the hosts that `reasons` names, and warn of each."""
        nodes = [node for node in self.nodes if node.host.name not in reasons]
        return Survey(nodes, [*self.faults, *reasons.values()], [*self.warnings, *reasons.values()], self.unfetched)

    def holds(self, layout: Layout) -> bool:
        return replicas_that_fit(layout, *self.hosts_and_gpus) > 0

    def nodes_for(self, layout: Layout, replicas: int = 1) -> list[Node]:
        """Return the nodes, or raise `PlacementError` if they could not hold the layout even when idle.

        Hosts that lack the model are left out while the others hold that many `replicas`.
        """
        fetched = self.without(dict.fromkeys(self.unfetched, ""))
        if self.unfetched and replicas_that_fit(layout, *fetched.hosts_and_gpus) >= replicas:
            return fetched.nodes
        try:
            assign(layout, *self.hosts_and_gpus)
        except PlacementError as shortage:
            raise PlacementError(" ".join([f"{shortage}.", *self.faults])) from None
        return self.nodes


def survey(settings: Model) -> Survey:
    """Check every host in the cluster, and return those that can run this model and the faults of the rest."""
    here, (nodes, left_out) = Node.here(), roll_call()
    lacking = model_problems(nodes, {node.host.name: settings.model_on(node.host.name) for node in nodes})
    if not settings.source:  # Otherwise a host fetches what it lacks, once it has been chosen.
        left_out |= lacking
    nodes = [node for node in nodes if node.host.name not in left_out]
    found = Survey([], [f"Host {name}: {reason}." for name, reason in left_out.items()], [], frozenset(lacking))
    same_release = {node.host.name: (node,) for node in nodes if node.release == here.release}
    checks = ask_each(preflight_here, same_release)
    for node in nodes:
        name = node.host.name
        if name not in same_release:
            found.faults.append(f"Host {name} runs rigserve {node.release} and not {here.release}.")
        elif node.on_cpu != here.on_cpu:
            found.faults.append(f"Host {name} and this replica's host do not both have real GPUs.")
        elif not (check := checks.get(name)) or check.unusable:
            found.faults.append(f"Host {name}: {check.unusable if check else checks.errors[name]}.")
        elif differences := version_differences(versions(), check.versions):
            found.faults.append(f"Host {name} runs {differences}.")
        else:
            found.nodes.append(node.model_copy(update={"barred": frozenset(check.barred)}))
            found.faults.extend(f"Host {name}: {reason}." for reason in check.barred.values())
            found.warnings.extend(f"Host {name}: {f.message}." for f in check.findings if f.level in ("warn", "fail"))
    return found


def wait_for_hosts(settings: Model, announce: Callable[[str], None]) -> None:
    """Wait, for up to an hour, while hosts that the config names are missing and the others cannot hold a replica."""
    deadline_s = time.monotonic() + JOIN_LIMIT_S
    while settings.wait_for_hosts and time.monotonic() < deadline_s:
        nodes, left_out = roll_call()
        missing = set(settings.wait_for_hosts) - {node.host.name for node in nodes} - set(left_out)
        if not missing or replicas_that_fit(settings.layout, [node.host for node in nodes]):
            return
        announce(f"waiting for hosts: {', '.join(sorted(missing))}")
        time.sleep(_JOIN_POLL_S)


def replicas_possible(settings: Model, ruled_out: dict[str, str]) -> int | None:
    """Count this model's replicas and those that the free cards would hold. Return None during a claim."""
    nodes, holders = survey(settings).without(ruled_out).nodes, read_records()[0]
    if (free := free_cards(nodes, holders)) is None:
        return None
    own = sum(record.model == settings.served_name for record in holders)
    return own + replicas_that_fit(settings.layout, [node.host for node in nodes], free)


def cards_for_api(here: Node, claim: Claim, found: Survey) -> list[str]:
    """Return the UUIDs that the replica's own process may see: its claimed cards here, or else any usable ones.

    vLLM asks NVML about the first visible card, so none of them may be a lost card.
    """
    claimed = [
        uuid
        for placement in claim.plan.assignment.placements
        if placement.host == here.host.name
        for uuid in placement.uuids
    ]
    nodes = [node for node in found.nodes if node.host.name == here.host.name and node.host.uuids]
    return list(dict.fromkeys(claimed or (node.host.uuids[gpu] for node in nodes for gpu in node.usable_gpus)))


def launch_for(settings: Model, claim: Claim, progress_key: str) -> Launch:
    """Build the `Launch` for the claimed cards. Raises `UserError` if one of several hosts is on loopback."""
    host_settings = {}
    for name, node in claim.nodes.items():
        host = node.host
        assert host.address and host.interface, "`Node.at` fills these in"
        if len(claim.nodes) > 1 and (ip_address(host.address).is_loopback or host.interface == "lo"):
            raise UserError(
                f"host {name} is on loopback, which other hosts cannot reach; correct its address or interface"
            )
        host_settings[name] = HostSettings.of(host, settings.model_on(name))
    return Launch(
        plan=claim.plan,
        host_settings=host_settings,
        on_cpu=Node.here().on_cpu,
        bundles=claim.bundles,
        rdma=settings.rdma,
        progress_key=progress_key,
        keeper=claim.lease.keeper if claim.lease else "",
    )
