"""Controls which addresses the router and the replicas listen on."""

import socket


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def bind_to_node_address() -> None:
    """Make Serve bind this replica's gRPC port to the node's address. Call it in a deployment's constructor.

    After the constructor, Serve opens that port for calls between replicas. It would listen on every interface, and has
    no setting to prevent that.
    """
    import ray  # Ray reads its settings on import, and `listen` is called before they are made.
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    address = ray.util.get_node_ip_address()
    replica.add_port_to_grpc_server = lambda server, everywhere: add_port(server, f"{address}:0")
