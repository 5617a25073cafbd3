"""Define `rigserve serve`, which plans and serves a model on this host."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from rigserve.cli.common import KeepWeights, ServedName, Tune, Verbose, VllmArgs, require_serve_extra, show_proposal
from rigserve.cli.options import with_plan_options
from rigserve.cli.router.options import FILE_SETTINGS, with_model_options, with_router_options
from rigserve.common.errors import UserError
from rigserve.models import fetch_model, is_preset, read_shape
from rigserve.placement import planner
from rigserve.placement.cost.proposal import Proposal
from rigserve.placement.hardware.logical import gpus_wanted, logical_host
from rigserve.placement.hardware.rig import Rig, load_rig
from rigserve.placement.launch.passed_args import check_args_for_exl3, memory_warnings, options_for_vllm_args
from rigserve.placement.options import PlanOptions
from rigserve.serve_apps.protocol.service import RouterSettings, Service
from rigserve.serve_apps.router.requests.keys import Keyring

if TYPE_CHECKING:
    from rigserve.cluster.host.node import Node


@with_plan_options
@with_router_options
@with_model_options
def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder, a Hugging Face id, or a preset.")],
    options: PlanOptions,
    router: RouterSettings,
    routing: dict[str, Any],
    vllm_args: VllmArgs = None,
    rig: Annotated[Path | None, typer.Option(help="A rig file with this host's settings.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The API's port; 0 picks a free one.")] = 8000,
    served_name: ServedName = None,
    share_gpu: Annotated[
        bool, typer.Option("--share-gpu", help="Put every stage on the first card, to try a pipeline. Slow.")
    ] = False,
    tune: Tune = True,
    keep_weights: KeepWeights = True,
    verbose: Verbose = False,
) -> None:
    """Serve a model on this host, until Ctrl-C."""
    require_serve_extra()
    from rigserve.embedded import free_port, serving
    from rigserve.serve_apps.router.server.tls import Certificate

    options = options_for_vllm_args(vllm_args or (), options)
    files = {name: str(Path(path).expanduser().absolute()) for name in FILE_SETTINGS if (path := getattr(router, name))}
    router = router.model_copy(update=files)
    Certificate.of(router.tls_cert, router.tls_key)
    router.require_keys((keyring := Keyring(router.key_file)).required)
    port, console = free_port(port, router.host), Console(stderr=True, highlight=False)
    for warning in keyring.warnings:
        console.print(warning, markup=False, soft_wrap=True)
    if exl3 := read_shape(model).exl3:  # Set TP now, since it decides how many logical or shared GPUs to make.
        check_args_for_exl3(vllm_args or ())
        options = options.model_copy(update={"tp": options.tp or exl3.tp})
    node = _local_node(rig, options, share_gpu)
    proposal, folder = plan_here(node, model, options)
    service = Service(
        served_name=served_name or model,
        model=str(folder),
        layout=proposal.plan.layout,
        vllm_args=tuple(vllm_args or ()),
        tune=tune,
        keep_weights=keep_weights,
        **routing,
        router=router,
    )
    show_plan(proposal, node, console)
    for warning in memory_warnings(service.vllm_args):
        console.print(warning, markup=False)
    with serving(service, node, port, console, verbose) as url, suppress(KeyboardInterrupt):
        print(f"Serving {service.served_name} at {url}/v1. Ctrl-C stops it.\nIts status is at {url}/status", flush=True)
        wait_for_interrupt()


def wait_for_interrupt() -> None:
    while True:
        signal.pause()


def _local_node(rig_file: Path | None, options: PlanOptions, share_gpu: bool) -> "Node":
    from rigserve.cluster.host.this_host import own_entry, sharing_first_card, visible_host, with_real_cards
    from rigserve.cluster.runtime.local import on_loopback

    host = found = visible_host()
    if rig_file:
        rig = load_rig(rig_file)
        entry = rig.hosts[0] if len(rig.hosts) == 1 else own_entry(rig)
        if entry is None:
            raise UserError(
                f"no host in {rig_file} has this machine's address or name. `rigserve serve` uses one host; "
                "for several, see `rigserve configs`"
            )
        host = with_real_cards(entry, found) if found else entry
    if host and found and share_gpu:
        if (options.tp or options.dcp or 1) > 1:
            raise UserError("--share-gpu is for stages of one card; leave out --tp")
        host = sharing_first_card(host, gpus_wanted(options))
    return on_loopback(host or logical_host("local", gpus_wanted(options)), on_cpu=found is None)


def plan_here(node: "Node", model: str, options: PlanOptions) -> tuple[Proposal, Path]:
    """Plan the model for this host and then fetch it, so that a mistake is found before a download."""
    if is_preset(model):
        if not node.host.model_path:
            raise UserError(f"{model} is a preset, with no weights; name its folder, or a --rig with a `model_path`")
        model = str(Path(node.host.model_path).expanduser())
        if not Path(model).exists():
            raise UserError(f"the `model_path` of host {node.host.name}, {model}, does not exist")
    return planner.plan(Rig(hosts=(node.host,)), read_shape(model), options), fetch_model(model).absolute()


def show_plan(proposal: Proposal, node: "Node", console: Console) -> None:
    show_proposal(proposal, console)
    if node.on_cpu:
        console.print("These GPUs are logical: the engine runs on the CPU.")
