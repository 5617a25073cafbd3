"""Test hosts on one machine: each has its own network, processes, home folder, /dev/shm and sshd."""

import ctypes
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from importlib.metadata import requires
from pathlib import Path

import psutil
from packaging.requirements import Requirement

from tests.servers import users_env, wait_for

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
SCRATCH = "/var/tmp"
"""Private to each host."""

_CLONE_NEWNET = 0x40000000


def unavailable():
    """Why hosts cannot be made here, if they cannot."""
    if os.geteuid() != 0:
        return "making namespaces needs root"
    if not SSHD or not all(map(shutil.which, ("ip", "nsenter", "rsync", "ssh", "unshare"))):
        return "needs iproute2, util-linux, rsync and OpenSSH's client and server"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "this container may not make namespaces"
    return None


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)


class NamespaceHost:
    def __init__(self, name, address, folder, key, model):
        self.name, self.address, self.interface = name, address, f"eth-{name}"
        self.home, self.model_path = folder / name, f"{SCRATCH}/model-on-{name}"
        self.home.mkdir()
        # Hosts install the real wheel, but have no network, so they borrow its dependencies from this environment.
        (self.home / "borrowed.txt").write_text("\n".join(Requirement(each).name for each in requires("rigserve")))
        settings = {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "PYTHONPATH": sysconfig.get_path("purelib"),
            "UV_EXCLUDE": self.home / "borrowed.txt",
            "UV_OFFLINE": 1,
            "HF_HUB_OFFLINE": 1,
            "CUDA_VISIBLE_DEVICES": "",
            "RAY_AUTH_MODE": "token",
            "TMPDIR": SCRATCH,
            "RIGSERVE_STATE_DIR": self.home / ".rigserve",
            "VLLM_PP_LAYER_PARTITION": "1,7",  # Left over from an earlier set-up.
        }
        (self.home / ".bashrc").write_text("".join(f"export {k}={shlex.quote(str(v))}\n" for k, v in settings.items()))
        (self.home / "passwd").write_text(f"root:*:0:0::{self.home}:/bin/bash\nsshd:*:74:74::/run/sshd:/bin/false\n")
        make_key(self.home / "host_key")
        sshd = f"-o HostKey={self.home}/host_key -o AuthorizedKeysFile={key}.pub -o StrictModes=no -o PidFile=none"
        script = f"""set -e
            for folder in /dev/shm /run {SCRATCH}; do mount -t tmpfs none $folder; done
            mkdir /run/sshd {self.model_path}
            mount --bind {shlex.quote(str(model))} {self.model_path}
            mount --bind {self.home}/passwd /etc/passwd
            hostname host-{name}
            ip link set lo up
            {SSHD} -f /dev/null {sshd}
            touch {self.home}/up
            sleep infinity & wait"""
        spaces = ["--net", "--pid", "--mount", "--uts", "--ipc", "--mount-proc", "--fork", "--kill-child"]
        self._outer = psutil.Popen(["unshare", *spaces, "bash", "-c", script])
        wait_for((self.home / "up").exists, 30, f"host {name}")
        self.pid = self._outer.children()[0].pid

    def run(self, command, timeout=120):
        enter = ["nsenter", "--target", str(self.pid), "--net", "--pid", "--mount", "--uts", "--ipc"]
        shell = ["bash", "-c", f"cd; source .bashrc; {command}"]
        return checked([*enter, *shell], timeout, {"HOME": str(self.home), "PATH": os.environ["PATH"]})

    def plug_into(self, switch):
        """`switch` is the host whose own interface is the bridge."""
        if switch is self:
            self.run(f"ip link add {self.interface} type bridge")
        else:
            ends = [self.interface, "netns", self.pid, "type", "veth", "peer", f"to-{self.name}", "netns", switch.pid]
            checked(["ip", "link", "add", *map(str, ends)], 10)
            switch.run(f"ip link set to-{self.name} master {switch.interface} up")
        self.run(f"ip address add {self.address}/24 dev {self.interface} && ip link set {self.interface} up")

    @contextmanager
    def network(self):
        """Within the block, this thread and what it starts are on the host's network."""
        with Path("/proc/thread-self/ns/net").open() as ours, Path(f"/proc/{self.pid}/ns/net").open() as theirs:
            _enter(theirs)
            try:
                yield
            finally:
                _enter(ours)

    def close(self):
        self._outer.kill()
        self._outer.wait(30)


def _enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


def checked(command, timeout, env=None):
    # Output goes through a file: a daemon that the command leaves running would hold a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, timeout=timeout, env=env or users_env()
        )
        output.seek(0)
        text = output.read()
    assert done.returncode == 0, f"{command}\n{text[-5000:]}"
    return text
