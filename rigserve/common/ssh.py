"""Run a script on a host over SSH. As Ray's launcher does, this checks no host key and asks for no password."""

import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rigserve.common.errors import UserError

CONNECT_S = 8
_SSH_FAILED = 255
_OPTIONS = (
    *("BatchMode=yes", f"ConnectTimeout={CONNECT_S}", "ServerAliveInterval=5", "ServerAliveCountMax=3"),
    *("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR", "ForwardAgent=no"),
)


class Unreachable(UserError):
    pass


class KeyRefused(Unreachable):
    pass


class Login(NamedTuple):
    user: str
    host: str
    key: str | None
    """With None, SSH tries the user's usual keys."""

    @classmethod
    def parse(cls, text: str, user: str, key: str) -> "Login":
        """Read `HOST` or `USER@HOST`."""
        match = re.fullmatch(r"(?:([A-Za-z_][\w.@-]*)@)?(\w[\w.-]*)", text.strip(), re.ASCII)
        if not match:
            raise UserError(f"give a host as ADDRESS or USER@ADDRESS, on SSH's usual port, not {text[:100]!r}")
        return cls(match[1] or user, match[2], key)

    def __str__(self) -> str:
        return f"{self.user}@{self.host}"

    def command(self, script: str, arguments: Sequence[str] = ()) -> list[str]:
        """Return the command that runs a `sh` script there. The arguments reach it as text, whatever they hold."""
        key = ["-i", str(Path(self.key).expanduser()), "-o", "IdentitiesOnly=yes"] if self.key else []
        options = [word for option in _OPTIONS for word in ("-o", option)]
        return [
            "ssh",
            *options,
            *key,
            "-l",
            self.user,
            "--",
            self.host,
            shlex.join(["sh", "-c", script, "sh", *arguments]),
        ]

    def run(self, script: str, arguments: Sequence[str], limit_s: float) -> "subprocess.CompletedProcess[Any]":
        """Run a script and return its output as bytes, or raise `Unreachable` with the remedy."""
        try:
            command = self.command(script, arguments)
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit_s)
        except subprocess.TimeoutExpired:
            raise Unreachable(
                f"{self} did not answer within {limit_s:g} s. See whether its disk or driver hangs"
            ) from None
        except FileNotFoundError:
            raise UserError("this machine has no `ssh`; install OpenSSH's client") from None
        if done.returncode != _SSH_FAILED:
            return done
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200].removeprefix("ssh: ").rstrip(".")
        if "Permission denied" in cause:
            remedy = shlex.join(["ssh-copy-id", "-i", str(Path(self.key or "").expanduser()), str(self)])
            raise KeyRefused(f"{self} refuses the SSH key. Check the user's name, and run `{remedy}`")
        raise Unreachable(f"SSH cannot reach {self} ({cause}). Check the address, and that the host runs sshd")
