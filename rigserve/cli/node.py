"""`rigserve node`."""

from pathlib import Path
from typing import Annotated

import typer

from placement.errors import UserError
from placement.rig import load_rig
from rigserve.cli.extras import require_serve_extra

app = typer.Typer(no_args_is_help=True, help="Work with this host as a member of a cluster.", rich_markup_mode=None)


@app.command()
def start(
    head: Annotated[bool, typer.Option("--head", help="Start a new cluster here.")] = False,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Join the cluster of this head.")] = None,
    rig: Annotated[Path | None, typer.Option(help="A rig file with this host's settings.")] = None,
    name: Annotated[str | None, typer.Option(help="This host's name. By default, found by its address.")] = None,
    autoscaling_config: Annotated[Path | None, typer.Option(help="For `ray up`, which starts the other hosts.")] = None,
) -> None:
    """Probe this host's cards and start Ray on it. `ray stop` ends it."""
    require_serve_extra()
    from cluster.join import address_towards, start_raylet
    from cluster.local import LOOPBACK
    from cluster.node import Node
    from cluster.this_host import own_entry, visible_host, with_real_cards

    if head == (address is not None):
        raise UserError("give either --head or --address HOST:PORT")
    host = found = visible_host(name)
    if rig:
        entry = own_entry(load_rig(rig), name)
        if entry is None:
            raise UserError(f"no host in {rig} has this machine's address or name; add it, or give --name")
        host = with_real_cards(entry, found) if found else entry
    if host is None:
        raise UserError("this host has no NVIDIA card; to join it with logical GPUs, describe it in a --rig file")
    reachable_from = address_towards(address) if address else LOOPBACK
    node = Node.at(host.address or reachable_from, host, on_cpu=found is None)
    start_raylet(node, address, autoscaling_config)
    kind = "logical GPUs, and engines here run on the CPU" if node.on_cpu else "GPUs"
    print(f"Host {host.name} has joined from {node.host.address} ({node.host.interface}) with {host.gpu_count} {kind}.")
