"""Hosts for the CPU engine, which have as many logical GPUs as they are asked for."""

from placement.cards import CPU, Card
from placement.errors import UserError
from placement.options import PlanOptions
from placement.rig import Host
from placement.topology import Topology
from placement.topology_text import MAX_GPUS


def logical_host(name: str, gpus: int) -> Host:
    if not 1 <= gpus <= MAX_GPUS:
        raise UserError(f"a host can have 1 to {MAX_GPUS} logical GPUs, not {gpus}; lower --tp or use fewer stages")
    return Host(name=name, gpu=(Card.model_validate(CPU),), topology=Topology.uniform(gpus))


def gpus_wanted(options: PlanOptions) -> int:
    return (options.tp or options.dcp or 1) * (options.stages or 1)
