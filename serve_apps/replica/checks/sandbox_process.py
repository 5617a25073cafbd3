"""Forks a child for each trial, so that a crash, a hang or a large allocation costs no other request anything.

The argument is the descriptor of a file with the engine's pickled config. Standard input is a socket, which brings one
more socket for each trial. On that, the child sends its process id, reads the pickled trial and writes the pickled
result. This process ends when its replica does.
"""

import os
import pickle
import resource
import signal
import socket
import struct
import sys

import psutil

from rigserve.serve_apps.replica.checks.sandbox import MEMORY_BYTES, PID, TRIAL_S
from rigserve.serve_apps.replica.checks.trials import Trials

_MESSAGE_CHARACTERS = 400


def _run_trial(trials: Trials, connection: socket.socket) -> None:
    signal.alarm(TRIAL_S + 1)  # The replica ends a late child first, unless it has died itself.
    os.nice(5)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY_BYTES,) * 2)
    connection.sendall(struct.pack(PID, os.getpid()))
    name, arguments = pickle.load(connection.makefile("rb"))
    outcome: tuple[object, str | None]
    try:
        outcome = getattr(trials, name)(*arguments), None
    except Exception as error:
        outcome = None, str(error).strip()[:_MESSAGE_CHARACTERS] or type(error).__name__
    connection.sendall(pickle.dumps(outcome))


def _receive(replica: socket.socket) -> socket.socket | None:
    _, descriptors, *_ = socket.recv_fds(replica, 1, 1)
    return socket.socket(fileno=descriptors[0]) if descriptors else None


def main() -> None:
    replica = socket.socket(fileno=0)
    with os.fdopen(int(sys.argv[1]), "rb") as config:
        trials = Trials(pickle.load(config))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while connection := _receive(replica):
        with connection:
            if not os.fork():
                try:
                    _run_trial(trials, connection)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
