"""Predicts the time of an all-reduce inside a stage, and of a hop between stages, in seconds."""

import math
from dataclasses import replace

from rigserve.placement.constants import Constants
from rigserve.placement.cost.stage_config import StageConfig
from rigserve.placement.hardware.rig import Network

# From the link and collective benchmarks of cebeuq/glm53-cmp170hx-recipe (docs/p2p.md and docs/comm.md).
PEER_SHARE = 5.79 / 8
PEER_STEP_S = 2.1e-6
NCCL_LAUNCH_S = 8e-6
CUSTOM_LAUNCH_S = 9e-6

# Assumed: no published run isolates these.
NVLINK_LANE_GB_S = 25
SMALL_BYTES = 128 * 1024
"""This much of a message goes by a low-latency protocol, and the rest at the bulk rate."""
SOCKET_HOP_S = 10e-6
RDMA_HOP_S, RDMA_SHARE = 50e-6, 0.9
TCP_HOP_S, TCP_SHARE = 300e-6, 0.6
RELAY_S = 20e-6
"""The time that one more tensor, the top-k selection, adds to a hop."""


def all_reduce_s(config: StageConfig, nbytes: float, constants: Constants) -> float:
    ranks = config.tp
    if ranks == 1:
        return 0
    steps = 2 * (ranks - 1)
    small = min(nbytes, SMALL_BYTES)
    line = 1e9 * (NVLINK_LANE_GB_S * int(config.link[2:]) if config.uses_nvlink else config.pcie_gb_s)
    crowd = max(2, config.crowd)
    if not config.peer_access:
        # Every byte goes up a switch's one uplink and comes down again. NCCL's LL protocol doubles the small part.
        latency_us = constants.crowded_us if crowd == ranks > 2 else constants.staged_us
        rate = line * constants.staged_share * 2 / crowd
        return math.log2(ranks) * latency_us * 1e-6 + (nbytes + small) * steps / ranks / rate
    rate = line * PEER_SHARE
    bulk = (nbytes - small) * steps / ranks / rate
    if config.all_reduce == "custom":
        # Each rank reads every other's copy, so all the cards behind switches contend, and not just neighbours.
        crowding = (ranks / 2 if crowd > 2 else 1) ** constants.crowding_exponent
        return CUSTOM_LAUNCH_S + (ranks - 1) * small * crowding / rate + bulk
    crowding = (crowd / 2) ** constants.crowding_exponent
    step_s = PEER_STEP_S * (2 if config.link == "SYS" else 1)
    return NCCL_LAUNCH_S + steps * step_s + 2 * small * steps / ranks * crowding / rate + bulk


def exchange_s(config: StageConfig, ranks: int, nbytes: float, constants: Constants) -> float:
    """Return the time of an all-gather into `nbytes`, or of an all-to-all of them.

    NCCL moves half of what it would move to all-reduce them.
    """
    return all_reduce_s(replace(config, tp=ranks, all_reduce="nccl"), nbytes / 2, constants)


def hop_s(
    a: StageConfig, b: StageConfig, crossing: str, network: Network, nbytes: float, constants: Constants
) -> float:
    """Return the time to send `nbytes` from stage `a` to stage `b`. `crossing` is as `hop_between` returns it."""
    rate = 1e9 * min(end.pcie_gb_s * (PEER_SHARE if end.p2p else constants.staged_share) for end in (a, b))
    latency = constants.hop_ms * 1e-3
    if crossing == "socket":
        latency += SOCKET_HOP_S
    elif crossing == "network":
        extra, share = (RDMA_HOP_S, RDMA_SHARE) if network.rdma else (TCP_HOP_S, TCP_SHARE)
        latency += extra
        rate = min(rate, network.gbit_s * 1e9 / 8 * share)
    return latency + nbytes / rate
