"""Keep a replica's own port on its host's cluster address."""

import ray
from ray.serve._private import replica


def bind_to_node_address() -> None:
    """Call in a deployment's constructor.

    Serve then opens a gRPC port for calls between replicas, on every interface and with no setting to narrow it.
    """
    add_port = replica.add_port_to_grpc_server
    address = ray.util.get_node_ip_address()
    replica.add_port_to_grpc_server = lambda server, everywhere: add_port(server, f"{address}:0")
