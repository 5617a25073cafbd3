"""Have a replica's hosts fetch their shards, and check that they all hold the checkpoint that was planned."""

import os
import subprocess
import sys
from collections.abc import Collection, Mapping
from itertools import combinations

from rigserve.cluster.host.node import Node
from rigserve.cluster.runtime.survey import ask_each
from rigserve.cluster.state.notices import report_download
from rigserve.common.errors import HostError, UserError
from rigserve.placement.hardware.rig import Host
from rigserve.placement.launch.settings import Launch
from rigserve.placement.models.identity import Identity, identity_at
from rigserve.placement.models.shards import stages_by_host
from rigserve.placement.plan import Layout

FETCHING = "fetching weights"
FETCH_LIMIT_S = 48 * 3600
_IDENTIFY_S = 600
_OUR_ERROR = "rigserve: "


def _fetch_here(host: Host, source: str, path: str, layout: Layout, stages: Collection[int]) -> None:
    """Run `rigserve checkpoint fetch`, which ends at its next line of progress if this process dies."""
    part = ["--layout", layout.model_dump_json(), "--stages", ",".join(map(str, stages)), "--progress-s", "2"]
    cap = ["--read-mb-s", str(host.read_mb_s)] if host.read_mb_s else []
    command = [sys.executable, "-P", "-m", "rigserve", "checkpoint", "fetch", *part, *cap, "--", source, path]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    line = ""
    try:
        with subprocess.Popen(command, env={**os.environ, **host.env}, errors="replace", **pipes) as child:  # type: ignore[call-overload]
            for line in filter(str.strip, child.stderr):
                report_download(host.name, line.strip()[:400])
    finally:
        report_download(host.name, "")
    if status := child.returncode:
        cause = line.strip().removeprefix(_OUR_ERROR) if status > 0 else f"signal {-status} ended the fetch"
        report_download(host.name, f"the fetch failed: {cause[:400]}")  # The other hosts may go on for hours.
        raise UserError(cause or f"the fetch ended with status {status}")


def fetch_weights(launch: Launch, nodes: Mapping[str, Node], source: str) -> None:
    """Fetch on all the hosts at once, and raise a `HostError` that names each one that could not."""
    layout = launch.plan.layout
    asked = {
        name: (nodes[name], nodes[name].host, source, launch.host_settings[name].model_path, layout, stages)
        for name, stages in stages_by_host(launch.plan.assignment).items()
    }
    if errors := ask_each(_fetch_here, asked, FETCH_LIMIT_S).errors:
        raise HostError({name: f"Host {name} cannot fetch its weights: {error}." for name, error in errors.items()})


def require_one_checkpoint(launch: Launch, nodes: Mapping[str, Node], planned: Identity | None) -> None:
    paths = {name: settings.model_path for name, settings in launch.host_settings.items()}
    found = ask_each(identity_at, {name: (nodes[name], path) for name, path in paths.items()}, _IDENTIFY_S)
    if found.errors:
        raise HostError({name: f"Host {name}: {error}." for name, error in found.errors.items()})
    require_alike(found, paths, planned)


def require_alike(found: Mapping[str, Identity], paths: Mapping[str, str], planned: Identity | None) -> None:
    """Raise `HostError` for each host that does not hold the planned checkpoint, or `UserError` if two hosts differ."""
    reasons = {
        name: f"Host {name} does not hold the planned model in {paths[name]}: {difference}."
        for name, identity in found.items()
        if planned and (difference := identity.difference(planned))
    }
    if reasons:
        raise HostError(reasons, "Correct its `model_path`, or write the configs again for the model that is there.")
    for (first, one), (second, other) in combinations(found.items(), 2):
        if difference := other.difference(one):
            raise UserError(
                f"host {second} holds another checkpoint in {paths[second]} than host {first} does in {paths[first]}: "
                f"{difference}. Copy one revision to both"
            )
