"""Define `rigserve configs`, which writes a rig's config files or checks a Serve config."""

import getpass
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from rigserve.cli.common import KeepWeights, ServedName, Tune, VllmArgs, show_proposal
from rigserve.cli.options import with_plan_options
from rigserve.cli.router.options import FILE_SETTINGS, with_model_options, with_router_options
from rigserve.common.errors import UserError
from rigserve.configs.check import check_config
from rigserve.configs.service import model_paths, plan_service, planned_identity, replica_range
from rigserve.configs.write import DEFAULT_SSH_KEY, HostAccess, shell_word, write_configs
from rigserve.models import read_shape
from rigserve.placement.hardware.rig import load_rig
from rigserve.placement.options import PlanOptions
from rigserve.serve_apps.protocol.service import RouterSettings

Port = Annotated[int, typer.Option(min=1, max=65535, help="The API's port on the head.")]
MinReplicas = Annotated[int, typer.Option(min=1, max=256, help="How many replicas always run.")]
MaxReplicas = Annotated[int | None, typer.Option(min=1, max=256, help="Autoscale up to this many.")]
Replan = Annotated[bool, typer.Option("--replan", help="When a card dies, plan again without it.")]
SshKey = Annotated[
    str, typer.Option(help="The private SSH key. Ray copies it to the head, so use it for nothing else.")
]
Python = Annotated[str, typer.Option(help="The Python version that every host runs.")]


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
    port: Port = 8000,
    min_replicas: MinReplicas = 1,
    max_replicas: MaxReplicas = None,
    replan: Replan = False,
    tune: Tune = True,
    keep_weights: KeepWeights = True,
    ssh_user: Annotated[str | None, typer.Option(help="The user on the hosts. By default, you.")] = None,
    ssh_key: SshKey = DEFAULT_SSH_KEY,
    python: Python = "3.11",
) -> None:
    """Write the files for `ray up` and `serve deploy`, or check a Serve config."""
    if check:
        notes = check_config(check, rig_file, model)
        print("\n".join([f"{check} is valid.", *notes]))
        return
    if not (rig_file and model and out):
        raise UserError("give RIG, --model and --out, or else --check FILE")
    check_head_settings(router, python)
    replicas, rig, shape = replica_range(min_replicas, max_replicas), load_rig(rig_file), read_shape(model)
    planned = plan_service(
        rig,
        shape,
        options,
        replicas,
        vllm_args or (),
        served_name=served_name or model,
        **model_paths(rig, model),
        checkpoint=planned_identity(model),
        replan=replan,
        tune=tune,
        keep_weights=keep_weights,
        router=router.model_copy(update={"port": port}),
        **routing,
    )
    access = HostAccess(ssh_user or getpass.getuser(), ssh_key, python)
    cluster, serve = map(shell_word, write_configs(out, rig, planned.service, access, planned.proposal.kv_pool_tokens))
    show_proposal(planned.proposal, Console(highlight=False))
    print(
        *planned.notes,
        f"\nNext, from this folder:\n  ray up {cluster}\n  RAY_AUTH_MODE=token serve deploy {serve}",
        sep="\n",
    )


def check_head_settings(router: RouterSettings, python: str) -> None:
    if not re.fullmatch(r"3\.1[123](\.\d+)?", python):
        raise UserError(f"--python takes a version from 3.11 to 3.13, not {python!r}")
    router.require_keys(bool(router.key_file))
    for name in FILE_SETTINGS:
        if not (getattr(router, name) or "/").startswith(("/", "~")):
            raise UserError(f"--{name.replace('_', '-')} is a path on the head, so start it with / or ~")
