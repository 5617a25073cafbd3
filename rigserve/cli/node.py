"""Define `rigserve node`, which joins this host to a cluster and ends a card's quarantine."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from rigserve.cli.common import require_serve_extra
from rigserve.common.errors import UserError
from rigserve.placement.hardware.rig import load_rig

app = typer.Typer(no_args_is_help=True, help="Work with this host as a member of a cluster.", rich_markup_mode=None)


@app.command()
def start(
    head: Annotated[bool, typer.Option("--head", help="Start a new cluster here.")] = False,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Join the cluster of this head.")] = None,
    rig: Annotated[Path | None, typer.Option(help="A rig file with this host's settings.")] = None,
    name: Annotated[str | None, typer.Option(help="This host's name. By default, found by its address.")] = None,
    autoscaling_config: Annotated[Path | None, typer.Option(help="The cluster config that `ray up` passes.")] = None,
    keep: Annotated[bool, typer.Option("--keep", help="For systemd: supervise Ray, and redeploy.")] = False,
    share_gpu: Annotated[
        bool, typer.Option("--share-gpu", help="Let the first card stand in for all that --rig lists, to try a config.")
    ] = False,
) -> None:
    """Probe this host's cards and start Ray on it. `ray stop` ends it."""
    require_serve_extra()
    from rigserve.cluster.host.node import Node
    from rigserve.cluster.host.this_host import described_host
    from rigserve.cluster.runtime.join import address_towards, start_raylet
    from rigserve.cluster.runtime.local import LOOPBACK
    from rigserve.operate import supervisor

    if head == (address is not None):
        raise UserError("give either --head or --address HOST:PORT")
    if share_gpu and not rig:
        raise UserError("--share-gpu needs a --rig file, which says how many GPUs the card stands in for")
    if supervisor.is_up(head):
        if not keep:
            raise UserError("this host has joined a cluster already; `ray stop` ends that")
        fresh = False
    else:
        if keep:
            supervisor.end_leftovers()
        host, on_cpu = described_host(load_rig(rig) if rig else None, name, share_gpu)
        if host is None:
            raise UserError("this host has no NVIDIA card; to join it with logical GPUs, describe it in a --rig file")
        reachable_from = address_towards(address) if address else LOOPBACK
        node, fresh = Node.at(host.address or reachable_from, host, on_cpu), True
        start_raylet(node, address, autoscaling_config)
        kind = "logical GPUs, and engines here run on the CPU" if on_cpu else "GPUs"
        where = f"{node.host.address} ({node.host.interface})"
        print(f"Host {host.name} has joined from {where} with {host.gpu_count} {kind}.", flush=True)
    if keep:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        supervisor.supervise(head, fresh)


@app.command()
def clear(card: Annotated[str, typer.Argument(metavar="CARD", help="Its PCI address or UUID.")]) -> None:
    """End a card's quarantine. Run it on the card's host."""
    require_serve_extra()
    from rigserve.cluster.host.quarantine import open_quarantine

    with open_quarantine() as record:
        if not record.clear(card):
            raise UserError(
                f"{card[:60]!r} is not in quarantine here; the list holds {', '.join(record.quarantined) or 'no card'}"
            )
    print("The next replica may use it.")
