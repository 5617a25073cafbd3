"""Define `rigserve configs`, which writes a rig's config files or checks a Serve config."""

import getpass
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from rigserve.cli.common import ServedName, Tune, VllmArgs, show_proposal
from rigserve.cli.options import with_plan_options
from rigserve.cli.router.options import FILE_SETTINGS, with_model_options, with_router_options
from rigserve.common.errors import UserError
from rigserve.configs.check import check_config
from rigserve.configs.write import HostAccess, write_configs
from rigserve.models import is_preset, read_shape
from rigserve.placement import planner
from rigserve.placement.hardware.rig import Rig, load_rig
from rigserve.placement.launch.passed_args import check_args_for_exl3, memory_warnings, options_for_vllm_args
from rigserve.placement.options import PlanOptions
from rigserve.placement.replanner import chosen_in
from rigserve.serve_apps.protocol.service import Replicas, RouterSettings, Service


@with_plan_options
@with_router_options
@with_model_options
def configs(
    options: PlanOptions,
    router: RouterSettings,
    routing: dict[str, Any],
    rig_file: Annotated[Path | None, typer.Argument(metavar="RIG", help="The first host is the head.")] = None,
    vllm_args: VllmArgs = None,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="A preset, a folder or a Hugging Face id.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write the files to.")] = None,
    check: Annotated[Path | None, typer.Option(metavar="FILE", help="Check a Serve config and write nothing.")] = None,
    served_name: ServedName = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The API's port on the head.")] = 8000,
    min_replicas: Annotated[int, typer.Option(min=1, max=256, help="How many replicas always run.")] = 1,
    max_replicas: Annotated[int | None, typer.Option(min=1, max=256, help="Autoscale up to this many.")] = None,
    replan: Annotated[bool, typer.Option("--replan", help="When a card dies, plan again without it.")] = False,
    tune: Tune = True,
    ssh_user: Annotated[str | None, typer.Option(help="The user on the hosts. By default, you.")] = None,
    ssh_key: Annotated[
        str, typer.Option(help="The private SSH key. Ray copies it to the head, so use it for nothing else.")
    ] = "~/.ssh/rigserve",
    python: Annotated[str, typer.Option(help="The Python version that every host runs.")] = "3.11",
) -> None:
    """Write the files for `ray up` and `serve deploy`, or check a Serve config."""
    if check:
        notes = check_config(check, rig_file, model)
        print("\n".join([f"{check} is valid.", *notes]))
        return
    if not (rig_file and model and out):
        raise UserError("give RIG, --model and --out, or else --check FILE")
    if not re.fullmatch(r"3\.1[123](\.\d+)?", python):
        raise UserError(f"--python takes a version from 3.11 to 3.13, not {python!r}")
    if (max_replicas or min_replicas) < min_replicas:
        raise UserError("--max-replicas is below --min-replicas")
    options = options_for_vllm_args(vllm_args or (), options)
    router.require_keys(bool(router.key_file))
    for name in FILE_SETTINGS:
        if not (getattr(router, name) or "/").startswith(("/", "~")):
            raise UserError(f"--{name.replace('_', '-')} is a path on the head, so start it with / or ~")
    rig, shape = load_rig(rig_file), read_shape(model)
    if shape.exl3:
        check_args_for_exl3(vllm_args or ())
    replicas = Replicas(min=min_replicas, max=max_replicas or min_replicas)
    # Hosts may join later, so the rig need hold only the minimum.
    room = planner.most_replicas(rig, shape, options, replicas.max) if replicas.max > replicas.min else 0
    options = options.model_copy(update={"replicas": max(room, replicas.min)})
    proposal = planner.plan(rig, shape, options)
    default_path, paths = _model_paths(rig, model)
    service = Service(
        served_name=served_name or model,
        model=default_path,
        model_paths=paths,
        layout=proposal.plan.layout,
        rdma=rig.network.rdma,
        network_gbit_s=rig.network.gbit_s,
        vllm_args=tuple(vllm_args or ()),
        replicas=replicas,
        replan=replan,
        chosen=chosen_in(options),
        optimize=options.optimize,
        tune=tune,
        **routing,
        router=router.model_copy(update={"port": port}),
    )
    access = HostAccess(ssh_user or getpass.getuser(), ssh_key, python)
    cluster, serve = write_configs(out, rig, service, access, proposal.kv_pool_tokens)
    show_proposal(proposal, Console(highlight=False))
    for warning in memory_warnings(service.vllm_args):
        print(warning)
    if options.replicas < replicas.max:
        print(f"This plan is for {options.replicas} replica(s), since the rig holds no more until other hosts join.")
    print(f"\nNext, from this folder:\n  ray up {_word(cluster)}\n  RAY_AUTH_MODE=token serve deploy {_word(serve)}")


def _word(path: Path) -> str:
    """Return the path as one word of a shell command, which no program takes for a flag."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def _model_paths(rig: Rig, model: str) -> tuple[str, dict[str, str]]:
    """Return the model's default path, which a host that joins later uses, and each host's path that differs."""
    paths = {host.name: host.model_path for host in rig.hosts if host.model_path}
    if is_preset(model):
        if lacking := [host.name for host in rig.hosts if host.name not in paths]:
            raise UserError(
                f"{model} is a preset, with no weights; give host {lacking[0]} a `model_path` in the rig file"
            )
        default = paths[rig.hosts[0].name]
    else:
        folder = Path(model).expanduser()
        default = str((folder.parent if folder.is_file() else folder).absolute()) if folder.exists() else model
    return default, {name: path for name, path in paths.items() if path != default}
