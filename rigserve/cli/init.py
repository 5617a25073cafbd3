"""Define `rigserve init`, which inspects bare hosts and writes all that `ray up` and `serve deploy` need."""

import getpass
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from rich.console import Console

from rigserve.cli.common import KeepWeights, ServedName, Tune, show_proposal
from rigserve.cli.configs import MaxReplicas, MinReplicas, Port, Python, Replan, SshKey, check_head_settings
from rigserve.cli.options import with_plan_options
from rigserve.cli.router.options import with_model_options, with_router_options
from rigserve.common.errors import UserError, file_errors
from rigserve.common.ssh import Login
from rigserve.common.yaml_file import suggest
from rigserve.configs.service import default_path, model_paths, plan_service, planned_identity, replica_range
from rigserve.configs.write import DEFAULT_SSH_KEY, HostAccess
from rigserve.models import default_source, is_preset, read_shape
from rigserve.placement.models.identity import Identity
from rigserve.placement.options import PlanOptions
from rigserve.serve_apps.protocol.service import RouterSettings
from rigserve.setup.deploy_folder import DeployFolder, Memory

_HOSTS_HELP = "The hosts, with the head first. With none, this machine."
_PATH_HELP = "Where each host keeps the weights. By default, a folder in ~/.rigserve/models."
_SOURCE_HELP = "The Hugging Face id to fetch, with an optional @REVISION. By default, MODEL or its preset's source."
_OF_THE_MODEL = ("source", "model_path", "fetch", "served_name")
_FORGET_HELP = "Forget this option of an earlier run, as in --forget layers. Repeatable."
_RECALLED = "rigserve.recalled"


def _recall(ctx: typer.Context, param: typer.CallbackParam, value: Any) -> Any:
    """Once --out and --forget are both known, make the options of the folder's last run the defaults of this one."""
    given = ctx.meta.setdefault(_RECALLED, {})
    given[param.name] = value
    if len(given) == 2:
        memory, flags = Memory.load(given["out"]), _flags(ctx)
        for flag in given["forget"] or ():
            if (flag := f"--{flag.lstrip('-')}") not in flags.values():
                raise UserError(f"there is no option {flag[:40]} to forget; {suggest(flag, flags.values())}")
            memory.options = {name: each for name, each in memory.options.items() if flags.get(name) != flag}
        ctx.default_map, ctx.meta[_RECALLED] = memory.options, memory
    return value


def _flags(ctx: Any) -> dict[str, str]:
    return {param.name: param.opts[0] for param in ctx.command.params if param.opts[0].startswith("--")}


@with_plan_options
@with_router_options
@with_model_options
def init(
    ctx: typer.Context,
    options: PlanOptions,
    router: RouterSettings,
    routing: dict[str, Any],
    model: Annotated[str, typer.Option("--model", metavar="MODEL", help="A preset, a Hugging Face id or a folder.")],
    logins: Annotated[list[str] | None, typer.Argument(metavar="[USER@HOST]...", help=_HOSTS_HELP)] = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", is_eager=True, callback=_recall, help="The folder to write.")
    ] = Path("deploy"),
    forget: Annotated[
        list[str] | None, typer.Option(metavar="OPTION", is_eager=True, callback=_recall, help=_FORGET_HELP)
    ] = None,
    source: Annotated[str | None, typer.Option(metavar="ID", help=_SOURCE_HELP)] = None,
    fetch: Annotated[bool, typer.Option(help="Have each host download its own shards.")] = True,
    model_path: Annotated[str | None, typer.Option(metavar="DIR", help=_PATH_HELP)] = None,
    vllm_arg: Annotated[list[str] | None, typer.Option(metavar="ARG", help="Pass this to vLLM. Repeatable.")] = None,
    served_name: ServedName = None,
    port: Port = 8000,
    min_replicas: MinReplicas = 1,
    max_replicas: MaxReplicas = None,
    replan: Replan = False,
    tune: Tune = True,
    keep_weights: KeepWeights = True,
    ssh_key: SshKey = DEFAULT_SSH_KEY,
    python: Python = "3.11",
) -> None:
    """Inspect the hosts over SSH, plan the model, and write a deploy folder. No host is changed.

    Run again, it keeps the earlier options and your edits to the files, and shows what changed.
    """
    from rigserve.checkpoint.hub import Source
    from rigserve.setup import requirements
    from rigserve.setup.finish import HEAD_KEY_FILE, Finish
    from rigserve.setup.survey import Survey, edited_model_paths
    from rigserve.setup.weights import HubModel

    memory: Memory = ctx.meta[_RECALLED]
    typed = {name: value for name, value in ctx.params.items() if _source_of(ctx, name) == "COMMANDLINE"}
    if memory.options.get("model", model) != model:  # What was said of the last model does not hold for this one.
        memory.options = {name: value for name, value in memory.options.items() if name not in _OF_THE_MODEL}
        source, model_path, served_name = map(typed.get, ("source", "model_path", "served_name"))
        fetch = typed.get("fetch", True)
    if recalled := [flag for name, flag in _flags(ctx).items() if name in memory.options and name not in typed]:
        print(f"As in the last run: {', '.join(recalled)}. --forget drops one.")
    memory.options |= {name: value for name, value in typed.items() if name not in ("out", "forget")}
    hosts = [Login.parse(each, getpass.getuser(), ssh_key) for each in logins or ()]
    if not (model_path or "/").startswith(("/", "~/")):
        raise UserError("--model-path is a path on each host, so start it with / or ~/")
    # The API has a key from the start, so the owner's own machine may reach it.
    reachable = {"host": "0.0.0.0"} if hosts and "host" not in memory.options else {}
    router = router.model_copy(update={"port": port, "key_file": router.key_file or HEAD_KEY_FILE, **reachable})
    check_head_settings(router, python)
    if hosts:
        _require_ssh_key(ssh_key)

    with TemporaryDirectory() as scratch:
        named = (source or default_source(model)) if fetch else None
        hub, others = None, []
        try:
            hub = HubModel(Source.parse(memory.commits.get(named, named)), Path(scratch)) if named else None
            if is_preset(model) and not (hub or model_path):
                raise UserError(
                    "a preset has no weights, so name them with --source, or their folder with --model-path"
                )
        except UserError as error:
            others.append(f"The model: {error}.")
        path = model_path or (hub.default_path if hub else "~" if others else default_path(model))
        edited = {} if "model_path" in typed else edited_model_paths(out)
        survey, folder = Survey(hosts, path, edited, python), DeployFolder(out, typed)
        downloads, planned = {}, None
        if survey.can_plan and not others:
            rig = survey.stage_rig(folder)
            try:
                planned = plan_service(
                    rig,
                    hub.shape if hub else read_shape(model),
                    options,
                    replica_range(min_replicas, max_replicas),
                    vllm_arg or (),
                    served_name=served_name or model,
                    **model_paths(rig, model, bool(hub)),
                    source=str(hub.source) if hub else None,
                    checkpoint=Identity.of_config(hub.config) if hub else planned_identity(model),
                    wait_for_hosts=tuple(host.name for host in rig.hosts),
                    **{"replan": replan, "tune": tune, "keep_weights": keep_weights, "router": router, **routing},
                )
                downloads = hub.downloads(rig, planned.service.layout, planned.replicas) if hub else {}
            except UserError as error:
                others.append(f"The plan: {error}.")
    for host in survey.answered:
        if not others or hub:
            host.problems += requirements.folder_problems(host, str(hub.source) if hub else None)
        entry = host.host_in(rig) if downloads else None
        download = downloads.get(entry.name) if entry else None
        if hub and hub.repository.needs_token and entry and download:
            host.problems += requirements.token_problems(host, hub.source.repository, entry.env)
        host.problems += requirements.disk_problems(host, download.disk_bytes if download else 0)
    survey.require_no_problem(others)

    assert planned
    access = HostAccess(hosts[0].user if hosts else getpass.getuser(), ssh_key, python)
    finish = Finish(folder, rig, planned, access, survey.hosts[0])
    show_proposal(planned.proposal, Console(highlight=False))
    lines = [*planned.notes, *survey.warnings(), *finish.download_lines(hub, downloads), *folder.changes()]
    folder.write()
    memory.commits = {named: str(hub.source)} if named and hub else {}
    memory.save(out)
    print("\n".join([*lines, *finish.make_first_key(), *finish.next_commands()]))


def _source_of(ctx: Any, name: str) -> str:
    return str(ctx.get_parameter_source(name).name)


def _require_ssh_key(name: str) -> None:
    """Make the default key if there is none. Ray copies it to the head, so the owner's own key is not used."""
    if (path := Path(name).expanduser()).is_file():
        return
    if name != DEFAULT_SSH_KEY:
        raise UserError(f"the SSH key {path} does not exist")
    with file_errors("write", path):
        path.parent.mkdir(0o700, exist_ok=True)
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], stdin=subprocess.DEVNULL, timeout=30
        )
    print(f"Made the SSH key {path}, for this rig alone.")
