"""Write the systemd units that bring a cluster back after a reboot, whatever order its hosts boot in."""

import re

from rigserve.common.errors import UserError

_UNIT = """\
# Written by `rigserve configs`.
[Unit]
Description=rigserve {role}
Wants=network-online.target
After=network-online.target remote-fs.target nvidia-persistenced.service
# A worker keeps trying for as long as the head is down.
StartLimitIntervalSec=0

[Service]
User={user}
# The shell finds the user's home folder, which a system unit's %h does not.
ExecStart=/bin/sh -c 'exec {command} --keep'
Restart=always
RestartSec=10
# Serve replaces a rank that the kernel ends for want of memory. By default systemd would stop all of Ray here.
OOMPolicy=continue
LimitMEMLOCK=infinity
LimitNOFILE=1048576
TasksMax=infinity

[Install]
WantedBy=multi-user.target
"""


def units(user: str, node_start: str, head: str) -> dict[str, bytes]:
    """Return the head's and the workers' unit by file name. `node_start` is the command, and `head` is HOST:PORT."""
    if not re.fullmatch(r"[A-Za-z_][\w.@-]{0,63}", user, re.ASCII):
        raise UserError(f"--ssh-user takes a user's name, not {user[:80]!r}")
    flags = {"head": "--head", "worker": f"--address {head}"}
    return {
        f"rigserve-{role}.service": _UNIT.format(role=role, user=user, command=f"{node_start} {own}").encode()
        for role, own in flags.items()
    }
