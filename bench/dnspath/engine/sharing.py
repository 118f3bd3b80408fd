"""One socket for several lookups: what is left of a wave, once its lookups are with their state machines."""

from __future__ import annotations

import _socket
import itertools
from collections.abc import Iterable, Sequence
from typing import NoReturn

from dnspath.engine.lookup import Lookup
from dnspath.engine.loop import SocketLoop
from dnspath.engine.sockets import clear_error_queue
from dnspath.resolver.machine import Broken, Received

_stand_in_descriptors = itertools.count(-2, -1)


class Share:
    """Stands in for a lookup's socket. It sends for real, and is handed its replies instead of reading them."""

    def __init__(self, owner: SharedSocket, ids: Sequence[bytes]) -> None:
        self.lookup: Lookup | None = None
        self.send, self.getsockopt = owner.sock.send, owner.sock.getsockopt
        self._owner, self._ids, self._descriptor = owner, ids, next(_stand_in_descriptors)

    def fileno(self) -> int:
        return self._descriptor

    def recvfrom(self, *_: int) -> NoReturn:
        raise BlockingIOError

    recvmsg = recvfrom

    def close(self) -> None:
        self._owner.release(self._ids)


class SharedSocket:
    def __init__(self, loop: SocketLoop, sock: _socket.socket) -> None:
        self.sock = sock
        self._loop = loop
        self._shares: dict[bytes, Share] = {}  # by query id
        self._handing_out = True
        loop.on_readable(sock.fileno(), self._read)

    def share(self, ids: Sequence[bytes]) -> Share:
        share = Share(self, ids)
        self._shares |= dict.fromkeys(ids, share)
        return share

    def release(self, ids: Iterable[bytes]) -> None:
        for query_id in ids:
            del self._shares[query_id]
        if not self._shares and not self._handing_out and self.sock.fileno() >= 0:
            del self._loop.callbacks[self.sock.fileno()]
            self.sock.close()

    def _read(self) -> None:
        arrivals: list[bytes | int] = []
        try:
            while len(arrivals) <= len(self._shares):
                arrivals.append(self.sock.recv(65535))
        except BlockingIOError:
            if number := clear_error_queue(self.sock):
                arrivals.append(number)
        except OSError as error:
            clear_error_queue(self.sock)
            arrivals.append(error.errno or 0)
        self.deliver(arrivals)

    def deliver(self, arrivals: Iterable[bytes | int]) -> None:
        """A reply goes to the lookup with its id; an error is the server's, so it goes to all."""
        self._handing_out = False
        for arrival in arrivals:
            if isinstance(arrival, int):
                for share in dict.fromkeys(self._shares.values()):
                    if share.lookup:
                        share.lookup.receive(Broken(1, arrival))
            elif (owner := self._shares.get(arrival[:2])) and owner.lookup:
                owner.lookup.receive(Received(1, owner.lookup.channels[0].server, arrival))
            else:
                self._loop.ignored_replies += 1
        self.release(())
