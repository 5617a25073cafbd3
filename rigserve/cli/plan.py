"""The `rigserve plan` command, which prints a plan and its predictions without starting anything."""

import json
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from rigserve.cli.common import AsJson
from rigserve.cli.options import ReplicaCount, with_plan_options
from rigserve.common.errors import UserError, file_errors
from rigserve.models import read_config, read_shape
from rigserve.placement import planner
from rigserve.placement.cost.deployed import pipeline_of
from rigserve.placement.hardware.cards import CPU
from rigserve.placement.hardware.rig import Rig, load_rig
from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.models.config import shape_from_config
from rigserve.placement.models.presets import PRESETS
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import Plan
from rigserve.report.data import proposal_data
from rigserve.report.launch import launch_data, launch_text
from rigserve.report.overview import Outcome, overview_data, overview_report
from rigserve.report.svg import draw
from rigserve.report.table import calibration_report, proposal_report

MAX_RIGS = 16
_RIG_HELP = "A rig file; 'rigserve probe' writes one. Several are set side by side."
_MODEL_HELP = "A preset, a folder or a Hugging Face id. Without it, the presets that fit are listed."


@with_plan_options
def plan(
    rig_files: Annotated[list[Path], typer.Argument(metavar="RIG...", help=_RIG_HELP)],
    options: PlanOptions,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help=_MODEL_HELP)] = None,
    replicas: ReplicaCount = 1,
    as_json: AsJson = False,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the plan as an SVG picture.")] = None,
    calibrate: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Fit the cost model to this run of `rigserve validate`.")
    ] = None,
    launch: Annotated[
        bool, typer.Option("--launch", help="Also print vLLM's flags and each host's environment.")
    ] = False,
) -> None:
    """Print the best plan for a rig. Options that you give are kept, and the rest are searched."""
    options = options.model_copy(update={"replicas": replicas})
    if model is None or len(rig_files) > 1:
        if svg or calibrate or launch:
            raise UserError("--svg, --calibrate and --launch need one rig file and --model")
        _print_overview(rig_files, model, options, as_json)
        return
    rig, shape, calibration = load_rig(rig_files[0]), read_shape(model), None
    if calibrate:
        from rigserve.validate.calibrate import calibration_from
        from rigserve.validate.folder import RunFolder

        calibration = calibration_from(
            RunFolder.finished(calibrate), lambda: pipeline_of(planner.plan(rig, shape, options).plan, rig, shape)
        )
        options = options.model_copy(update={"constants": calibration.constants})
    proposal = planner.plan_or_estimate(rig, shape, options)
    if svg:
        with file_errors("write", svg):
            svg.write_text(draw(rig, proposal, model), encoding="utf-8")
    extras = {"calibration": calibration.data()} if calibration else {}
    if launch:
        extras["launch"] = launch_data(_launch(proposal.plan, rig, model), read_config(model))
    if as_json:
        print(json.dumps(proposal_data(proposal) | extras, indent=2))
        return
    Console().print(proposal_report(proposal))
    if calibration:
        Console().print(calibration_report(calibration.fits, calibration.notes))
    if launch:
        print(launch_text(extras["launch"]))


def _print_overview(rig_files: Sequence[Path], model: str | None, options: PlanOptions, as_json: bool) -> None:
    """Plan the model, or else every preset, on each rig. A model that has no plan on a rig is a result too."""
    if len(rig_files) > MAX_RIGS:
        raise UserError(f"{len(rig_files)} rig files are more than the limit of {MAX_RIGS}")
    rigs = {str(path): load_rig(path) for path in rig_files}
    if model is None:
        shapes = {name: shape_from_config(config) for name, config in PRESETS.items()}
    else:
        shapes = {model: read_shape(model)}
    outcomes = []
    for (name, shape), (path, rig) in product(shapes.items(), rigs.items()):
        try:
            outcomes.append(Outcome(path, name, planner.plan_or_estimate(rig, shape, options, runners_up=False)))
        except UserError as error:
            outcomes.append(Outcome(path, name, str(error)))
    if as_json:
        print(json.dumps(overview_data(outcomes), indent=2))
    else:
        Console().print(overview_report(outcomes))


def _launch(chosen: Plan, rig: Rig, model: str) -> Launch:
    host_settings = {
        host.name: HostSettings.of(host, host.model_path or model) for host in map(rig.host, chosen.assignment.hosts)
    }
    return Launch(
        plan=chosen, host_settings=host_settings, on_cpu=chosen.layout.stages[0].gpu == CPU, rdma=rig.network.rdma
    )
