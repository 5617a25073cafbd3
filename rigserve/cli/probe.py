"""Define `rigserve probe`, which prints this host's entry for a rig file."""

from typing import Annotated

import typer

from rigserve.cluster.host.probe import probe_host
from rigserve.common.errors import UserError
from rigserve.placement.hardware.rig import Rig, dump_rig


def probe(
    name: Annotated[str | None, typer.Option(help="The host's name in the rig. Default: its hostname.")] = None,
) -> None:
    """Print this host's entry for a rig file, from NVML."""
    host = probe_host(name)
    if host is None:
        raise UserError(
            "NVML finds no NVIDIA GPU on this host; check that nvidia-smi works. "
            "To plan for cards that you do not have, write the rig file by hand"
        )
    if host.p2p:
        print("# p2p is the driver's claim. A patched driver can claim it where copies are corrupt.")
    print(dump_rig(Rig(hosts=(host,))), end="")
