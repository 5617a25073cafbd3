"""Hand file descriptors to a store in another process on this host, and take them back.

Shared memory lives while a descriptor for it is open, in a card as in the host. The store therefore keeps a rank's
weights alive without a CUDA context of its own. It listens on an abstract socket, which leaves no file behind and has
no permissions, so each end checks that the other runs as the same user.
"""

import os
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress

_ANSWER_S = 30
_TAKE, _PUT, _ONE, _END = b"take", b"put", b"one", b"end"
_MESSAGE_BYTES = 64


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _require_same_user(connection: socket.socket) -> None:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.getuid():
        raise PermissionError(f"the other end of the socket belongs to user {user}")


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _send(connection: socket.socket, descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:  # One message can carry only 253.
        socket.send_fds(connection, [_ONE], [descriptor])
    connection.send(_END)


def _receive(connection: socket.socket) -> list[int]:
    """Return all the descriptors that were sent, or close those that came and raise `OSError`."""
    descriptors: list[int] = []
    try:
        while True:
            message, attached, _, _ = socket.recv_fds(connection, _MESSAGE_BYTES, 1)
            descriptors += attached
            if message == _END:
                return descriptors
            if not attached:
                raise ConnectionError("the other end left, or this process has too many open files")
            os.set_inheritable(attached[0], False)
    except OSError:
        close_all(descriptors)
        raise


def _exchange(store: str, request: bytes, rank: int, descriptors: Sequence[int]) -> list[int]:
    with _socket() as connection:
        connection.settimeout(_ANSWER_S)
        connection.connect(f"\0{store}")
        _require_same_user(connection)
        connection.send(b"%b %d" % (request, rank))
        _send(connection, descriptors)
        return _receive(connection)


def take(store: str, rank: int) -> list[int]:
    """Return the rank's descriptors, if there are any. The store forgets them, and the caller must close them."""
    return _exchange(store, _TAKE, rank, ())


def put(store: str, rank: int, descriptors: Sequence[int]) -> None:
    """Give the store copies of the descriptors, in place of any that it has for the rank."""
    _exchange(store, _PUT, rank, descriptors)


class DescriptorStore:
    """Holds each rank's descriptors until they are taken or this process ends."""

    def __init__(self, name: str) -> None:
        self._held: dict[bytes, list[int]] = {}
        self._listener = _socket()
        self._listener.bind(f"\0{name}")
        self._listener.listen()
        threading.Thread(target=self._serve, name="descriptor-store", daemon=True).start()

    def _serve(self) -> None:
        while True:
            with suppress(OSError), self._listener.accept()[0] as connection:
                connection.settimeout(_ANSWER_S)
                _require_same_user(connection)
                self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        request, _, rank = connection.recv(_MESSAGE_BYTES).partition(b" ")
        given = _receive(connection)
        earlier, self._held[rank] = self._held.get(rank, []), given
        try:
            _send(connection, earlier if request == _TAKE else ())
        finally:
            close_all(earlier)
