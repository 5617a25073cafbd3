"""Tries large bodies and new grammars in another process, under limits on time and memory."""

import asyncio
import hashlib
import os
import pickle
import re
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache

from rigserve.serve_apps.protocol.errors import APIError

TRIAL_S = 10
MEMORY_BYTES = 1 << 30
MAX_GRAMMAR_BYTES = 1 << 20
SMALL_BODY_VALUES = 8000
"""A body with more commas and opening brackets than this, outside its strings, is validated in the sandbox first."""
AT_ONCE = 4
"""This many bodies, and as many grammars, are tried at once."""
PID = "!I"

_START_S = 120
_STACK_BYTES = 1 << 20
"""The engine's threads have at least twice this, so a grammar that would overflow their stack fails here first."""
_REMEMBERED_BYTES = 64 << 20
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')


def _is_large(body: bytes) -> bool:
    def values(text: bytes) -> int:
        return sum(map(text.count, (b",", b"[", b"{")))

    # Only UTF-8 can be searched like this, and every other encoding of JSON has zero bytes.
    return values(body) > SMALL_BODY_VALUES and (b"\0" in body or values(_STRING.sub(b"", body)) > SMALL_BODY_VALUES)


class Sandbox:
    def __init__(self, config: Any) -> None:
        """`config` is the engine's VllmConfig. The process starts with `start`, or else at its first trial."""
        self._config = pickle.dumps(config)
        self._process: subprocess.Popen[bytes] | None = None
        self._slots: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(AT_ONCE))
        self._compiling: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()
        self._passed: LRUCache[bytes, bytes] = LRUCache(_REMEMBERED_BYTES, getsizeof=len)

    def start(self) -> None:
        """Start the process unless it runs. Trials wait while it loads."""
        if self._process and self._process.poll() is None:
            return
        self.close()
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs, tempfile.TemporaryFile() as config:
            config.write(self._config)
            config.seek(0)
            command = [sys.executable, "-m", f"{__name__}_process", str(config.fileno())]
            self._process = subprocess.Popen(
                ["prlimit", f"--stack={_STACK_BYTES}", *command],
                stdin=theirs.fileno(),
                pass_fds=[config.fileno()],
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"},  # It forks.
            )

    def close(self) -> None:
        if self._process:
            self._control.close()
            self._process.kill()
            self._process.wait(TRIAL_S)
            self._process = None

    async def check_body(self, path: str, body: bytes) -> None:
        """Raise `APIError` for a large body that is invalid, since vLLM would take long to list all its faults."""
        if len(body) > SMALL_BODY_VALUES and _is_large(body):
            await self._try("body", path, body)

    async def check_grammar(self, grammar: Any) -> Any:
        """Return the StructuredOutputsParams as vLLM's validation leaves them, or raise `APIError`."""
        key = hashlib.sha256(text := repr(grammar).encode()).digest()
        if len(text) > MAX_GRAMMAR_BYTES:
            raise APIError(400, f"The grammar or schema is larger than the limit of {MAX_GRAMMAR_BYTES >> 20} MiB.")
        async with self._compiling.setdefault(key, asyncio.Lock()):
            if key not in self._passed:
                self._passed[key] = pickle.dumps(await self._try("grammar", grammar))
            return pickle.loads(self._passed[key])

    async def _try(self, name: str, *arguments: object) -> Any:
        """Call the method `name` of `Trials` in a new child of the sandbox, and return its result."""
        async with self._slots[name]:
            ours, theirs = socket.socketpair()
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            try:
                with theirs:
                    self.start()
                    socket.send_fds(self._control, [b"."], [theirs.fileno()])
                async with asyncio.timeout(_START_S):
                    (pid,) = struct.unpack(PID, await reader.readexactly(struct.calcsize(PID)))
                writer.write(pickle.dumps((name, arguments)))
                result, fault = await _outcome(reader, pid)
            except (OSError, EOFError):
                raise APIError(503, f"The process that checks a {name} is not ready.", retry_after_s=10) from None
            finally:
                writer.transport.abort()
        if fault:
            raise APIError(400, f"The {'grammar or schema' if name == 'grammar' else name} is refused: {fault}")
        return result


async def _outcome(reader: asyncio.StreamReader, pid: int) -> tuple[Any, str | None]:
    """Return a child's result, or the reason to refuse its request. A late or unwanted child is killed."""
    try:
        async with asyncio.timeout(TRIAL_S):
            result, fault = pickle.loads(await reader.read())
            return result, fault
    except (EOFError, ConnectionError, pickle.UnpicklingError):
        return None, f"it nests too deeply, or needs more than the limit of {MEMORY_BYTES >> 30} GiB of memory."
    except (TimeoutError, asyncio.CancelledError) as error:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        if isinstance(error, asyncio.CancelledError):
            raise
        return None, f"it takes more than the limit of {TRIAL_S} s to check."
