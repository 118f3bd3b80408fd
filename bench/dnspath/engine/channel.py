"""One socket of one lookup: datagrams over UDP, or framed messages over TCP."""

from __future__ import annotations

import _socket
import errno
import select
import socket

from dnspath.engine.sockets import (
    PORT,
    Exhausted,
    Sockets,
    clear_error_queue,
    family_of,
    raise_if_own_trouble,
    socket_address,
)
from dnspath.resolver.machine import Broken, Received

_LARGEST_MESSAGE = 65535


class Channel:
    """`sock` is None before it opens, after it closes, and while a finished step is only being replayed."""

    __slots__ = ("all_errors", "connected", "number", "server", "sock")
    tcp = False

    def __init__(self, number: int, server: str, *, connected: bool = True, all_errors: bool = False) -> None:
        self.number = number
        self.server = server
        self.connected = connected
        self.all_errors = all_errors
        self.sock: _socket.socket | None = None

    def open(self, sockets: Sockets, pod: int) -> None:
        """Raises OSError for the network's refusal, and Exhausted for this machine's."""
        self.sock = sockets.open(pod, family_of(self.server), socket.SOCK_DGRAM, all_errors=self.all_errors)
        try:
            if self.connected:
                self.sock.connect(socket_address(self.server))
            else:
                self.sock.bind(("", 0))
        except OSError as error:
            raise_if_own_trouble(error)
            raise

    def send(self, server: str, message: bytes) -> None:
        assert self.sock is not None
        try:
            if self.connected:
                self.sock.send(message)
            else:
                mapped = self.sock.family == socket.AF_INET6 and ":" not in server
                self.sock.sendto(message, socket_address(f"::ffff:{server}" if mapped else server))
        except BlockingIOError:
            raise Exhausted("send_buffer") from None

    def read(self) -> list[Received | Broken]:
        assert self.sock is not None
        try:
            data, sender = self.sock.recvfrom(_LARGEST_MESSAGE)
        except BlockingIOError:
            # An error that a send took is still queued, and glibc's poll sees it there.
            return [Broken(self.number, number)] if (number := clear_error_queue(self.sock)) else []
        except OSError as error:
            clear_error_queue(self.sock)
            return [Broken(self.number, error.errno or 0)]
        if self.connected:
            return [Received(self.number, self.server, data)]
        return [Received(self.number, sender[0].removeprefix("::ffff:") if sender[1] == PORT else "", data)]


class Stream(Channel):
    __slots__ = ("_epoll", "_incoming", "_outgoing", "_writable_wanted")
    tcp = True

    def open(self, sockets: Sockets, pod: int) -> None:
        self._epoll = sockets.epoll
        self._incoming, self._outgoing, self._writable_wanted = b"", b"", False
        self.sock = sockets.open(pod, family_of(self.server), socket.SOCK_STREAM)
        number = self.sock.connect_ex(socket_address(self.server))
        if number == errno.EADDRNOTAVAIL:
            raise Exhausted("ports")
        if number not in (0, errno.EINPROGRESS):
            error = OSError(number, errno.errorcode[number])
            raise_if_own_trouble(error)
            raise error

    def send(self, server: str, message: bytes) -> None:
        """Written when the loop next turns, so that a pair of queries shares a segment."""
        self._outgoing += len(message).to_bytes(2) + message
        self._want_writable(True)

    def _want_writable(self, wanted: bool) -> None:
        assert self.sock is not None
        if wanted != self._writable_wanted:
            self._writable_wanted = wanted
            self._epoll.modify(self.sock.fileno(), select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def read(self) -> list[Received | Broken]:
        assert self.sock is not None
        try:
            if self._outgoing:
                self._outgoing = self._outgoing[self.sock.send(self._outgoing, socket.MSG_NOSIGNAL) :]
                self._want_writable(bool(self._outgoing))
            data = self.sock.recv(_LARGEST_MESSAGE)
        except BlockingIOError:
            return []
        except OSError as error:
            return [Broken(self.number, error.errno or 0)]
        if not data:
            return [Broken(self.number, 0)]
        messages: list[Received | Broken] = []
        pending = self._incoming + data
        while len(pending) >= 2 and len(pending) >= (end := 2 + int.from_bytes(pending[:2])):
            messages.append(Received(self.number, self.server, pending[2:end]))
            pending = pending[end:]
        self._incoming = pending
        return messages
