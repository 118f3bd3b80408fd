"""Non-blocking sockets to port 53, on one epoll, made in the right pod. gevent patches none of them."""

from __future__ import annotations

import _socket
import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import resource
import select
import socket
import sys
from collections.abc import Sequence
from itertools import repeat, starmap
from typing import Any

from dnspath import linux

PORT = 53
_IP_RECVERR, _IPV6_RECVERR = 11, 25
_SO_MEMINFO = 55
_DATAGRAM = int(socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
_READABLE = select.EPOLLIN
_TIMER_ABSOLUTE = 1
_EXPECTED_DESCRIPTORS = 32_000
_SPARE_DESCRIPTORS = 32  # so that results can still be written when lookups have taken the rest

_OWN_TROUBLE = {
    errno.EMFILE: "descriptors",
    errno.ENFILE: "descriptors",
    errno.ENOSPC: "descriptors",  # epoll's limit on watches
    errno.EAGAIN: "ports",
    errno.EADDRINUSE: "ports",
    errno.ENOBUFS: "memory",
    errno.ENOMEM: "memory",
}


class Exhausted(Exception):
    """This machine, not the network, stopped a lookup. The argument names what ran out."""


def unpatched(module: str, name: str) -> Any:
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original(module, name) if monkey else getattr(sys.modules[module], name)


def raise_if_own_trouble(error: OSError) -> None:
    if cause := _OWN_TROUBLE.get(error.errno or 0):
        raise Exhausted(cause) from error


class Sockets:
    """`pods` are paths of network namespaces; with none, sockets are made where this process is.

    `ttl` marks every packet, so that a capture can tell this load from other traffic.
    """

    def __init__(self, pods: Sequence[str] = (), ttl: int | None = None) -> None:
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self.highest_descriptor = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS
        # With a second thread, each growth of the descriptor table pauses the process for milliseconds.
        with open(os.devnull) as any_file, contextlib.suppress(OSError):
            os.close(fcntl.fcntl(any_file, fcntl.F_DUPFD, min(self.highest_descriptor, _EXPECTED_DESCRIPTORS)))
        self.epoll: select.epoll = unpatched("select", "epoll")()
        self.pods = [os.open(path, os.O_RDONLY) for path in pods]
        self.current_pod = -1 if pods else 0
        self._home = os.open("/proc/thread-self/ns/net", os.O_RDONLY) if pods else None
        self._ttl = ttl
        self.options = functools.cache(self._list_options)

    def _list_options(self, family: int, *, all_errors: bool) -> list[tuple[int, int, int]]:
        ipv6 = family == socket.AF_INET6
        level = int(socket.IPPROTO_IPV6 if ipv6 else socket.IPPROTO_IP)
        options = [(level, _IPV6_RECVERR if ipv6 else _IP_RECVERR, 1)] if all_errors else []
        if self._ttl:
            options.append((level, socket.IPV6_UNICAST_HOPS if ipv6 else socket.IP_TTL, self._ttl))
            if ipv6:  # such a socket also reaches IPv4 servers, through mapped addresses
                options.append((int(socket.IPPROTO_IP), socket.IP_TTL, self._ttl))
        return options

    def enter(self, pod: int) -> None:
        linux.enter_network_namespace(self.pods[pod])
        self.current_pod = pod

    def open(self, pod: int, family: int, kind: int, *, all_errors: bool = False) -> _socket.socket:
        if self.pods and pod != self.current_pod:
            self.enter(pod)
        sock = None
        try:
            sock = _socket.socket(family, int(kind) | _socket.SOCK_NONBLOCK)
            if sock.fileno() > self.highest_descriptor:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            for option in self.options(family, all_errors=all_errors):
                sock.setsockopt(*option)
            self.epoll.register(sock.fileno(), select.EPOLLIN)
        except OSError as error:
            if sock is not None:
                sock.close()
            raise_if_own_trouble(error)
            raise
        return sock

    def connect_many(self, pod: int, server: str, all_errors: bool, count: int, *, watched: bool = True) -> list[int]:
        """Descriptors of connected UDP sockets, for the fast path. None at all if any cannot be made.

        Unless `watched`, epoll knows nothing of them.
        """
        if pod != self.current_pod:
            self.enter(pod)
        family, address, register = family_of(server), socket_address(server), self.epoll.register
        made: list[_socket.socket] = []
        try:
            made += starmap(_socket.socket, repeat((family, _DATAGRAM), count))
            for level, option, value in self.options(family, all_errors=all_errors):
                for sock in made:
                    sock.setsockopt(level, option, value)
            for sock in made:
                sock.connect(address)
            for sock in made if watched else ():
                register(sock.fileno(), _READABLE)
            if made[-1].fileno() <= self.highest_descriptor:
                return [sock.detach() for sock in made]
        except OSError:
            pass
        for sock in made:
            sock.close()
        return []

    def close(self) -> None:
        if self._home is not None:
            linux.enter_network_namespace(self._home)
            for descriptor in (self._home, *self.pods):
                os.close(descriptor)
        self.epoll.close()


def adopt(descriptor: int) -> _socket.socket:
    """The socket that owns, from now on, one of `connect_many`'s descriptors."""
    return _socket.socket(-1, _DATAGRAM, 0, descriptor)


def family_of(server: str) -> int:
    return _socket.AF_INET6 if ":" in server else _socket.AF_INET


@functools.lru_cache(maxsize=64)
def socket_address(server: str) -> tuple[Any, ...]:
    """Python ignores the scope in fe80::1%eth0 unless it is given as a number."""
    address, _, scope = server.partition("%")
    if not scope:
        return address, PORT
    try:
        return address, PORT, 0, int(scope) if scope.isdigit() else socket.if_nametoindex(scope)
    except (OSError, OverflowError):
        return address, PORT


def clear_error_queue(sock: _socket.socket) -> int:
    """With IP_RECVERR, epoll reports the socket until this is done. Returns the errno that was queued, or 0."""
    number = 0
    with contextlib.suppress(OSError):
        while True:
            for _, _, details in sock.recvmsg(1, 256, socket.MSG_ERRQUEUE)[1]:
                number = int.from_bytes(details[:4], sys.byteorder)
    return number


def dropped_datagrams(sock: _socket.socket) -> int:
    """Replies that reached this socket and did not fit in its buffer."""
    try:
        return int.from_bytes(sock.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, 36)[32:36], sys.byteorder)
    except OSError:
        return 0


class Alarm:
    """A descriptor that is readable from a set time on. Unlike epoll's own timeout, it is finer than a millisecond."""

    def __init__(self) -> None:
        self.descriptor: int = linux.libc.timerfd_create(1, os.O_NONBLOCK | os.O_CLOEXEC)  # 1: the monotonic clock
        self._setting = (ctypes.c_long * 4)()
        self._time_s = 0.0

    def set(self, time_s: float, now_s: float = 0.0) -> None:
        stays_ringing = time_s <= now_s and 0 < self._time_s <= now_s
        if time_s != self._time_s and not stays_ringing:
            self._time_s = time_s
            self._setting[2], self._setting[3] = divmod(int(time_s * 1e9) + 1, 1_000_000_000)
            linux.libc.timerfd_settime(self.descriptor, _TIMER_ABSOLUTE, self._setting, None)

    def close(self) -> None:
        os.close(self.descriptor)
