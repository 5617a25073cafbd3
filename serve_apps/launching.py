"""From a service to a Launch: which hosts may take a replica, and what each rank is told of its own."""

from ipaddress import ip_address

from cluster.claim import Claim
from cluster.node import Node
from cluster.survey import holding_model, joined_nodes
from placement.assign import assign
from placement.errors import PlacementError, UserError
from placement.launch import Launch, Site
from serve_apps.service import Model


def usable_nodes(service: Model) -> list[Node]:
    """Hosts that have the model and run what this one runs. Raises `PlacementError` if they cannot hold a replica."""
    here, nodes = Node.here(), joined_nodes()
    paths = {node.host.name: service.model_on(node.host.name) for node in nodes}
    stocked = holding_model(nodes, paths)
    unusable = {}
    for node in nodes:
        if node not in stocked:
            unusable[node.host.name] = f"has no config.json in {paths[node.host.name]}"
        elif node.release != here.release:
            unusable[node.host.name] = f"runs rigserve {node.release} and not {here.release}"
        elif node.on_cpu != here.on_cpu:
            unusable[node.host.name] = "and this replica's host do not both have real GPUs"
    usable = [node for node in nodes if node.host.name not in unusable]
    try:
        assign(service.layout, [node.host for node in usable])
    except PlacementError as shortage:
        reasons = (f"Host {name} {reason}." for name, reason in unusable.items())
        raise PlacementError(" ".join([f"{shortage}.", *reasons])) from None
    return usable


def launch_for(service: Model, claim: Claim, progress_key: str) -> Launch:
    sites = {}
    for name, node in claim.nodes.items():
        host = node.host
        assert host.address and host.interface, "`Node.at` fills these in"
        if len(claim.nodes) > 1 and (ip_address(host.address).is_loopback or host.interface == "lo"):
            raise UserError(
                f"host {name} is on loopback, which other hosts cannot reach; correct its address or interface"
            )
        sites[name] = Site(
            address=host.address,
            interface=host.interface,
            model_path=service.model_on(name),
            memory_utilization=host.memory_utilization,
            read_mb_s=host.read_mb_s,
            p2p=host.p2p,
            env=host.env,
        )
    return Launch(
        plan=claim.plan,
        sites=sites,
        on_cpu=Node.here().on_cpu,
        bundles=claim.bundles,
        rdma=service.rdma,
        progress_key=progress_key,
    )
