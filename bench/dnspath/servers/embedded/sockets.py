"""UDP sockets with room for the queries that arrive while the stand-in waits for a processor."""

from __future__ import annotations

import math
import socket

PORT = 53
_BUFFER_BYTES = 8 << 20
_MAX_SOCKETS = 16
_SO_RCVBUFFORCE = 33


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def widen_receive_buffer(receiver: socket.socket) -> None:
    try:
        receiver.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
    except OSError:
        receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)


def udp_socket(address: str) -> socket.socket:
    udp = socket.socket(family(address), socket.SOCK_DGRAM)
    udp.setblocking(False)
    udp.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    widen_receive_buffer(udp)
    return udp


def udp_listeners(address: str) -> list[socket.socket]:
    """Without root, net.core.rmem_max caps each socket's buffer, so several may have to share the port."""
    listeners = [udp_socket(address)]
    granted_bytes = listeners[0].getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
    listeners += [udp_socket(address) for _ in range(min(math.ceil(_BUFFER_BYTES / granted_bytes), _MAX_SOCKETS) - 1)]
    for listener in listeners:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.bind((address, PORT))
    return listeners
