"""Loads the router's certificate, and shakes hands on a new connection."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from rigserve.common.errors import UserError

_log = logging.getLogger("ray.serve")


class Certificate:
    def __init__(self, cert_file: str, key_file: str) -> None:
        """Load the files, or raise `UserError`."""
        self._files = [Path(name).expanduser() for name in (cert_file, key_file)]
        self._stamp = self._file_stamps()
        self.context = self._load()

    @classmethod
    def of(cls, cert_file: str | None, key_file: str | None) -> "Certificate | None":
        return cls(cert_file, key_file) if cert_file and key_file else None

    def _file_stamps(self) -> object:
        try:
            return [(stat.st_ino, stat.st_ctime_ns) for stat in map(Path.stat, self._files)]
        except OSError:
            return None

    def _load(self) -> ssl.SSLContext:
        cert, key = self._files

        def no_password() -> NoReturn:
            raise UserError(f"the TLS key {key} has a password, which the router cannot ask for")

        if missing := [path for path in self._files if not path.is_file()]:
            raise UserError(f"the TLS file {missing[0]} does not exist")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(cert, key, no_password)
        except ssl.SSLError:
            raise UserError(f"{cert} and {key} are not a PEM certificate and its private key") from None
        except OSError as error:
            raise UserError(f"cannot read {cert} or {key}: {error.strerror}") from None
        return context

    def reload(self) -> None:
        """Read the files again if they have changed. If they are now invalid, the last good ones stay in force."""
        if (stamp := self._file_stamps()) != self._stamp:
            self._stamp = stamp
            try:
                self.context = self._load()
            except UserError as error:
                _log.error("Keeping the earlier certificate: %s", error)


class Handshake(asyncio.Protocol):
    """Stands for a connection until its handshake has ended, and then hands it to the protocol that `make` returns.

    The event loop's own TLS server reports a connection only after its handshake, so silent ones could not be limited.
    """

    is_being_answered, unsent_bytes = False, 0

    def __init__(self, owner: Any, context: ssl.SSLContext, make: Callable[[], asyncio.Protocol]) -> None:
        self._owner, self._context, self._make = owner, context, make

    def connection_made(self, transport: Any) -> None:
        # uvloop ignores a pause here, and would read the start of the handshake. So the socket gets a new transport.
        sock = transport.get_extra_info("socket").dup()
        transport.abort()
        self._task = asyncio.create_task(
            asyncio.get_running_loop().connect_accepted_socket(
                self._make, sock, ssl=self._context, ssl_handshake_timeout=self._owner.limits.headers_s
            )
        )
        self._task.add_done_callback(lambda _: self._end(sock))
        self._owner.add(self)

    def _end(self, sock: socket.socket) -> None:
        self._owner.open.pop(self, None)
        if self._task.cancelled() or self._task.exception():
            sock.close()

    def check(self, now_s: float) -> None:
        """Do nothing, since the handshake has its own deadline."""

    def drop(self) -> None:
        self._owner.open.pop(self, None)
        self._task.cancel()
