"""Serve one replica on this host, on a Ray cluster of its own."""

import atexit
import errno
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from rich.console import Console

from rigserve import app
from rigserve.cluster.host.node import Node
from rigserve.cluster.runtime.local import LOOPBACK, local_cluster
from rigserve.common.errors import StartError, UserError
from rigserve.serve_apps.protocol.ports import listen
from rigserve.serve_apps.protocol.service import Service
from rigserve.serve_apps.replica.start_summary import kernels_line

_POLL_S, _STATUS_S, _WATCH_S = 0.5, 5, 2
_BEFORE_LOAD_S = 300
"""Starting Ray and claiming cards may take this long, on top of the replica's own deadline."""


def free_port(port: int, host: str = LOOPBACK) -> int:
    """Return `port` if it is free, and raise `UserError` otherwise. For 0, return any free port.

    The port stays bound here but does not listen. The router can then take it, and no process that asks the kernel for
    any port, as Ray's do, is given it first.
    """
    try:
        with listen(host, port) as trial:
            family, address = trial.family, trial.getsockname()
        atexit.register((reserved := socket.socket(family)).close)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(address)
        return int(address[1])
    except OSError as error:
        if error.errno not in (errno.EADDRINUSE, errno.EACCES):
            raise UserError(f"--host takes an address of this machine, or 0.0.0.0 for all, not {host!r}") from None
        reason = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be opened ({error.strerror})"
        raise UserError(f"port {port} {reason}; choose another with --port") from None


class _Phases:
    """This prints each new phase once, with the time since the start."""

    def __init__(self, console: Console) -> None:
        self.console, self.start, self.last = console, time.monotonic(), ""

    def show(self, phase: str) -> None:
        if phase and phase != self.last:
            self.console.print(f"[{time.monotonic() - self.start:4.0f} s] {phase}", markup=False, soft_wrap=True)
            self.last = phase


@contextmanager
def serving(
    service: Service,
    node: Node,
    port: int,
    console: Console,
    verbose: bool = False,
    build: Callable[..., Any] = app.build,
) -> Iterator[str]:
    """Deploy the service, and yield the API's URL once it can generate. SIGTERM and SIGHUP act as Ctrl-C does."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup it stays ignored.
            signal.signal(number, signal.default_int_handler)
    service = service.model_copy(update={"router": service.router.model_copy(update={"port": port})})
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(service.router.host, service.router.host)
    phases, url = _Phases(console), service.router.url_at(host)
    phases.show("starting Ray")
    with local_cluster([node], verbose) as logs:
        # This module imports Ray, which must first be set to loopback.
        from rigserve.serve_apps.replica.preparing import PREPARING_LIMIT_S

        phases.show("starting Serve")
        deploy(build(service.model_dump()), verbose)
        try:
            _wait_until_healthy(url, phases, service.start_deadline_s + _BEFORE_LOAD_S + PREPARING_LIMIT_S)
        except StartError as error:
            raise StartError(f"{error}\nThe logs are in {logs}; --verbose shows them as they come.") from None
        phases.show("ready")
        if not node.on_cpu:
            _show_kernels(console)
        with _showing_restarts(phases):
            yield url


class _Restarts:
    """This prints each crash after the first start, the phases of the next start, and why there is none."""

    def __init__(self, phases: _Phases) -> None:
        self._phases = phases
        self._serving: set[str] | None = None
        self._crashed: set[str] = set()
        self._starting: dict[str, str] = {}

    def show_changes(self) -> None:
        from rigserve.cluster.state.progress import read_progress
        from rigserve.cluster.state.replicas import read_records

        holding, gone = read_records()
        crashed = [*gone, *(record for record in holding if record.failure)]
        serving = {record.name for record in holding if record.serving and not record.failure}
        starting = {
            name: f"the start failed: {progress.failure.message}" if progress.failure else progress.phase
            for name, progress in read_progress().items()
        }
        if self._serving is not None:
            lines = [f"lost replica {crash.cause}" for crash in crashed if crash.name not in self._crashed]
            lines += [phase for name, phase in starting.items() if phase != self._starting.get(name)]
            lines += [f"replica {name} is ready" for name in sorted(serving - self._serving)]
            for line in lines:
                self._phases.show(line)
        self._serving, self._crashed, self._starting = serving, {crash.name for crash in crashed}, starting


@contextmanager
def _showing_restarts(phases: _Phases) -> Iterator[None]:
    restarts, done = _Restarts(phases), threading.Event()

    def watch() -> None:
        while not done.wait(_WATCH_S):
            try:
                restarts.show_changes()
            except Exception as error:
                phases.show(f"Ray does not answer: {error}")

    restarts.show_changes()
    thread = threading.Thread(target=watch, name="rigserve-restarts", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(_WATCH_S)


def _show_kernels(console: Console) -> None:
    from rigserve.cluster.state.replicas import read_records

    for record in read_records()[0]:
        lines = [kernels_line(index, stage["kernels"]) for index, stage in enumerate(record.stages)]
        console.print(*lines, *record.notes, sep="\n", markup=False)


def deploy(application: Any, verbose: bool) -> None:
    from ray import serve

    logging.getLogger("ray.serve").disabled = not verbose
    serve.start(proxy_location="Disabled", logging_config={"enable_access_log": False})
    target = serve.RunTarget(application, name="rigserve")
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)


def _wait_until_healthy(url: str, phases: _Phases, limit_s: float) -> None:
    from ray import serve

    from rigserve.cluster.state.progress import read_progress
    from rigserve.cluster.state.replicas import read_records

    deadline, ask_at, shown = time.monotonic() + limit_s, 0.0, set()
    # This asks our own router for its health, at an address that its certificate need not name.
    with httpx.Client(trust_env=False, timeout=15, verify=False) as client:
        while time.monotonic() < deadline:
            starting = list(read_progress().values())
            for progress in starting:
                if failure := progress.failure:
                    raise UserError(failure.message) if failure.is_user_error else StartError(failure.message)
            for crash in (each for each in read_records()[1] if each.name not in shown):
                shown.add(crash.name)
                phases.show(f"trying again after replica {crash.cause}")
            phases.show(", ".join(sorted({progress.phase for progress in starting})))
            # Asking Serve at every poll would take a third of a core from the replicas that are starting.
            if not starting or time.monotonic() > ask_at:
                status, ask_at = serve.status().applications["rigserve"], time.monotonic() + _STATUS_S
                if status.status == "DEPLOY_FAILED":
                    raise StartError(" ".join(part.message for part in (status, *status.deployments.values())))
                with suppress(httpx.TransportError):
                    if status.status == "RUNNING" and client.get(f"{url}/health").is_success:
                        return
            time.sleep(_POLL_S)
    raise StartError(f"still {phases.last} after {limit_s:g} s")
