"""Define `rigserve dry-run`, which tries a plan's claim on a local Ray cluster without loading a model."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from rigserve.cli.common import AsJson, require_serve_extra
from rigserve.cli.options import ReplicaCount, with_plan_options
from rigserve.common.errors import UserError
from rigserve.models import read_shape
from rigserve.placement import planner
from rigserve.placement.hardware.rig import load_rig
from rigserve.placement.options import PlanOptions
from rigserve.report.table import placement_table

if TYPE_CHECKING:
    from rigserve.cluster.runtime.claim import Claim

MAX_HOSTS = 16


@with_plan_options
def dry_run(
    rig_file: Annotated[Path, typer.Argument(metavar="RIG", help="A rig file.")],
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help="A preset, a folder or a Hugging Face id.")],
    options: PlanOptions,
    replicas: ReplicaCount = 1,
    as_json: AsJson = False,
) -> None:
    """Claim the plan's cards on a local Ray cluster with logical GPUs, and print what Ray granted."""
    require_serve_extra()
    from rigserve.cluster.runtime.local import local_cluster, on_loopback

    rig = load_rig(rig_file)
    if len(rig.hosts) > MAX_HOSTS:
        raise UserError(f"a dry run starts a raylet for each host, and takes at most {MAX_HOSTS}")
    proposal = planner.plan(rig, read_shape(model), options.model_copy(update={"replicas": replicas}))
    for warning in proposal.warnings:
        Console(stderr=True).print(warning, markup=False, highlight=False)
    with local_cluster([on_loopback(host, on_cpu=True) for host in rig.hosts]):
        from rigserve.cluster.runtime.claim import claim

        claims = [claim(proposal.plan.layout) for _ in range(replicas)]
    if as_json:
        print(json.dumps({"replicas": [{"stages": _stages(each)} for each in claims]}, indent=2))
        return
    for number, each in enumerate(claims):
        Console(highlight=False).print(f"Replica {number}, as Ray granted it", placement_table(each.plan), "")


def _stages(claim: "Claim") -> list[dict[str, Any]]:
    layout, cards = claim.plan.layout, [claim.granted[bundle] for bundle in claim.bundles]
    groups = [cards[first : first + layout.tp] for first in range(0, layout.ranks, layout.tp)]
    return [
        {"host": group[0].host, "gpus": [card.gpu for card in group], "layers": stage.layers, "link": placement.link}
        for group, stage, placement in zip(groups, layout.stages, claim.plan.assignment.placements, strict=True)
    ]
