"""Run a module of the plugin in a separate process, because a bad card can hang or kill it."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

_KILL_S = 10


class PluginProcessError(Exception):
    """The process failed or hung. The message is a predicate, such as "did not end within 300 s"."""

    def __init__(self, message: str, hung: bool = False, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.hung, self.out_of_memory = hung, out_of_memory


def run_plugin(
    module: str, arguments: Sequence[str], uuids: Sequence[str], env: Mapping[str, str], limit_s: int
) -> str:
    """Run the module and return its stdout. It sees only the cards `uuids`; with none, it runs on the CPU."""
    cards = {"CUDA_VISIBLE_DEVICES": ",".join(uuids), "TRITON_INTERPRET": str(int(not uuids))}
    # `timeout` also kills the processes that the module starts, and does so even if this one has died by then.
    command = ["timeout", "--signal=KILL", str(limit_s), sys.executable, "-m", module, *arguments]
    hung, began = PluginProcessError(f"did not end within {limit_s} s", hung=True), time.monotonic()
    try:
        done = subprocess.run(
            command,
            env={**os.environ, **env, **cards},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limit_s + _KILL_S,
        )
    except subprocess.TimeoutExpired:
        raise hung from None
    if done.returncode and time.monotonic() - began >= limit_s:
        raise hung
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2][:300] or f"status {done.returncode}"
        raise PluginProcessError(f"failed ({cause})", out_of_memory="out of memory" in done.stderr)
    return done.stdout
