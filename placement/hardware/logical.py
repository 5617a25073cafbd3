"""Makes hosts for the CPU engine, which have as many logical GPUs as the options ask for."""

from rigserve.common.errors import UserError
from rigserve.placement.hardware.cards import CPU, GpuSpec
from rigserve.placement.hardware.rig import Host
from rigserve.placement.hardware.topology import Topology
from rigserve.placement.hardware.topology_text import MAX_GPUS
from rigserve.placement.options import PlanOptions


def logical_host(name: str, gpus: int) -> Host:
    if not 1 <= gpus <= MAX_GPUS:
        raise UserError(f"a host can have 1 to {MAX_GPUS} logical GPUs, not {gpus}; lower --tp or use fewer stages")
    return Host(name=name, gpu=(GpuSpec.model_validate(CPU),), topology=Topology.uniform(gpus))


def gpus_wanted(options: PlanOptions) -> int:
    return (options.tp or options.dcp or 1) * (options.stages or 1)
