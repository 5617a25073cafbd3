"""Define `rigserve doctor`, `status`, `logs` and `resume`. Given a deploy folder, each runs on the head."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rigserve.cli.common import AsJson, require_serve_extra
from rigserve.common.errors import UserError
from rigserve.operate.remote import RemoteCluster
from rigserve.placement.hardware.rig import Rig, load_rig

if TYPE_CHECKING:
    from rigserve.cluster.checks.findings import Finding

_STYLES = {"ok": "green", "skipped": "dim", "warn": "yellow", "fail": "bold red"}

Deploy = Annotated[
    Path | None,
    typer.Argument(metavar="[DEPLOY]", help="A deploy folder. The command then runs on its head, over SSH."),
]


def _run_on_head(deploy: Path, *arguments: str | bool | None) -> NoReturn:
    words = [word for word in arguments if isinstance(word, str)]
    raise typer.Exit(RemoteCluster(deploy).run(words, Console().width))


def _this_host(rig: Rig | None, name: str | None, quick: bool) -> dict[str, list["Finding"]]:
    from rigserve.cluster.checks.findings import Finding
    from rigserve.cluster.host.node import Node
    from rigserve.cluster.host.this_host import described_host
    from rigserve.operate.doctor import examine, rdma, versions_text
    from rigserve.placement.hardware.logical import logical_host

    try:
        host, on_cpu = described_host(rig, name)
    except UserError as error:
        return {name or "here": [Finding("cards", "fail", str(error))]}
    node = Node(host=host or logical_host("here", 1), on_cpu=on_cpu)
    report = examine(node, quick)
    alone = Finding("network", "skipped", "no cluster runs here; once one does, every host is checked")
    found = [Finding("versions", "ok", versions_text(report)), alone, rdma(bool(rig and rig.network.rdma), False)]
    return {node.host.name: report.findings + found}


def _as_data(found: dict[str, list["Finding"]]) -> dict[str, Any]:
    return {"findings": [{"host": host, **each._asdict()} for host, own in found.items() for each in own]}


def doctor(
    deploy: Deploy = None,
    rig_file: Annotated[Path | None, typer.Option("--rig", help="Check the hosts against this rig file.")] = None,
    name: Annotated[str | None, typer.Option(help="This host's name in the rig file.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Skip the slow checks, which run on the cards.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check every host of the cluster, or this host if no cluster is up. The exit status is 1 if a check fails."""
    if deploy:
        if rig_file or name:
            raise UserError("a deploy folder has its own rig file, so leave out --rig and --name")
        _run_on_head(deploy, "doctor", "--rig=.rigserve/incoming/rig.yaml", quick and "--quick", as_json and "--json")
    require_serve_extra()
    from rigserve.cluster.runtime.running import connected, local_raylet
    from rigserve.operate.doctor import examine_cluster

    rig = load_rig(rig_file) if rig_file else None
    with Console(stderr=True).status("Checking"):
        if local_raylet():
            with connected():
                wanted = [host.name for host in rig.hosts] if rig else []
                found = examine_cluster(quick, wanted, bool(rig and rig.network.rdma))
        else:
            found = _this_host(rig, name, quick)
    if as_json:
        print(json.dumps(_as_data(found), indent=2))
    for host, findings in found.items() if not as_json else ():
        grid = Table.grid(padding=(0, 2))
        for each in findings:
            grid.add_row(Text(each.level, _STYLES[each.level]), Text(each.check), Text(each.message, overflow="fold"))
        Console().print(Text(f"Host {host}", "bold"), grid, "")
    raise typer.Exit(int(any(each.level == "fail" for findings in found.values() for each in findings)))


def _watch(deploy: Path | None) -> list[str]:
    from rigserve.operate.watch import watch

    if deploy:
        return watch((cluster := RemoteCluster(deploy)).status, cluster.installs)
    require_serve_extra()
    from rigserve.cluster.runtime.running import connected

    output = sys.stdout
    with connected(), redirect_stdout(output):
        from rigserve.operate.status import read_status

        return watch(read_status)


def status(
    deploy: Deploy = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Follow a start, and end with the API's URL or the cause of a failure.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the replicas, their stages and load progress, and every card."""
    if watch:
        if as_json:
            raise UserError("give --watch or --json, not both")
        print(*(f"Serving at {url}/v1. Its status is at {url}/status" for url in _watch(deploy)), sep="\n")
        return
    if deploy:
        _run_on_head(deploy, "status", as_json and "--json")
    require_serve_extra()
    from rigserve.cluster.runtime.running import connected

    with connected():
        from rigserve.operate.status import read_status, status_report

        found = read_status()
    if as_json:
        print(json.dumps(found, indent=2))
    for part in status_report(found) if not as_json else ():
        Console().print(part)


def logs(
    deploy: Deploy = None,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="How many lines to show; 0 for all.")] = 200,
    bundle: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a .tar.gz for a bug report, with no prompts or keys.")
    ] = None,
) -> None:
    """Merge every rank's log and the NVIDIA driver's errors (Xids) by time.

    With no cluster up, show the logs of this host's last session.
    """
    if deploy and bundle:
        RemoteCluster(deploy).fetch_bundle(bundle)
        print(f"Wrote {bundle}. It holds host names, addresses and paths.")
        return
    if deploy:
        _run_on_head(deploy, "logs", f"--lines={lines}")
    require_serve_extra()
    from rigserve.cluster.runtime.running import connected, local_raylet
    from rigserve.operate import logs
    from rigserve.operate.doctor import examine_cluster

    if local_raylet():
        with connected():
            from rigserve.operate.status import read_status

            found = logs.cluster_logs()
            facts = {"status": read_status(), "doctor": _as_data(examine_cluster(True, [], False))} if bundle else {}
    else:
        found, facts = logs.last_session_logs(), {"doctor": _as_data(_this_host(None, None, True))} if bundle else {}
    if bundle:
        logs.write_bundle(bundle, found, facts)
        print(f"Wrote {bundle}. It holds host names, addresses and paths.")
    else:
        print("\n".join(list(logs.merged(found))[-lines:]) or "There are no logs yet.")


def resume(deploy: Deploy = None) -> None:
    """Let replicas load at once, after crashes have paused them or three failed starts have stopped them."""
    if deploy:
        _run_on_head(deploy, "resume")
    require_serve_extra()
    from rigserve.cluster.runtime.running import connected

    with connected():
        from rigserve.cluster.state.replicas import read_records

        for record in (crashes := read_records()[1]):
            record.forget()
    print(f"Forgot {len(crashes)} crash(es). If `rigserve status` says DEPLOY_FAILED, run `serve deploy` again.")
