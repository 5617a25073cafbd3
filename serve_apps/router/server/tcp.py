"""Asks Linux how much of what was written to a TCP socket the peer has taken."""

import fcntl
import socket
import struct
import termios
from typing import NamedTuple

_ESTABLISHED = 1
_TCP_INFO = struct.Struct("=B119xQ72xQQ")  # These are the state, and the bytes acked, sent and retransmitted.

# sock_diag(7) describes these.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_HEADER = struct.Struct("=IHH8x")
_QUERY = struct.Struct("!BBxxiHH16s16s4xq")
_ANSWER = struct.Struct("=4xH66xI")  # These are nlmsg_type and idiag_rqueue.
_ANY = -1


class Sent(NamedTuple):
    established: bool
    acknowledged_bytes: int
    transmitted_bytes: int
    queued_bytes: int
    """The kernel holds these, either unsent or unacknowledged."""


def sent_on(sock: socket.socket) -> Sent:
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    state, acknowledged, sent, repeated = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
    (queued,) = struct.unpack("i", fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)))
    return Sent(state == _ESTABLISHED, acknowledged, max(sent - repeated, acknowledged), queued)


def unread_by_peer(sock: socket.socket) -> int:
    """Return the bytes in the peer's receive buffer, or 0 if the peer is on another host or the kernel will not say.

    A kernel acknowledges data until that buffer is full, whether or not its program reads any.
    """
    try:
        (peer, peer_port, *_), (own, own_port, *_) = sock.getpeername(), sock.getsockname()
        hosts = (socket.inet_pton(sock.family, host) for host in (peer, own))
        query = _QUERY.pack(sock.family, socket.IPPROTO_TCP, _ANY, peer_port, own_port, *hosts, _ANY)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + query)
            answer = kernel.recv(4096)
        kind, unread = _ANSWER.unpack_from(answer)
    except (OSError, struct.error):
        return 0
    # If no connection matches, the kernel describes any socket that listens on the peer's port.
    return int(unread) if kind == _SOCK_DIAG_BY_FAMILY and answer[_HEADER.size + 1] == _ESTABLISHED else 0


def reset_on_close(sock: socket.socket) -> None:
    """Make closing the socket discard its unsent data, which the kernel would otherwise keep for minutes."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
