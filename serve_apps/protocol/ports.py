"""The addresses that the router and the replicas listen on."""

import socket


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def bind_to_node_address() -> None:
    """Call in a deployment's constructor.

    Serve then opens a gRPC port for calls between replicas, on every interface and with no setting to narrow it.
    """
    import ray  # Ray reads its settings on import, and `listen` is called before they are made.
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    address = ray.util.get_node_ip_address()
    replica.add_port_to_grpc_server = lambda server, everywhere: add_port(server, f"{address}:0")
