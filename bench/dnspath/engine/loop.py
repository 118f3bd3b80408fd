"""The socket loop that all of a worker's lookups share."""

from __future__ import annotations

import heapq
import itertools
import posix
import random
import select
from collections import defaultdict
from collections.abc import Callable, Sequence
from time import monotonic

from dnspath.engine.channel import Channel
from dnspath.engine.lookup import Lookup
from dnspath.engine.sockets import Sockets, adopt
from dnspath.resolver.machine import Broken, Resolver, ThreadState

SWEEP_S = 0.04  # shorter than half of any resolver's timeout
MAX_EVENTS = 256
_MAX_BACKLOG = 16


class SocketLoop:
    """With `reuse_sockets`, a connected socket that saw no trouble serves the next lookup, one at a time."""

    def __init__(self, pods: Sequence[str] = (), *, ttl: int | None = None, reuse_sockets: bool = False) -> None:
        self.sockets = Sockets(pods, ttl)
        self.reuse_sockets = reuse_sockets
        self.lookups: set[Lookup] = set()
        self.ignored_replies = 0
        self.receive_overflows = 0
        # Nearly every wait ends within milliseconds, so a deadline gets its timer only at the next sweep.
        self.recently_active: set[Lookup] = set()
        self._timers: list[tuple[float, int, Lookup]] = []
        self._timer_numbers = itertools.count()
        self._readers: dict[int, tuple[Lookup, Channel]] = {}
        self.callbacks: dict[int, Callable[[], None]] = {}
        self._idle: dict[tuple[int, str, bool], list[int]] = defaultdict(list)  # descriptors
        ids = random.sample(range(65536), 65536)
        self.next_id = itertools.cycle([number.to_bytes(2) for number in ids]).__next__

    def start(
        self,
        resolver: Resolver,
        thread: ThreadState,
        name: str,
        types: tuple[int, ...],
        on_done: Callable[[Lookup], None],
        pod: int = 0,
    ) -> None:
        lookup = Lookup(self, pod, on_done)
        self.lookups.add(lookup)
        lookup.begin(resolver.lookup(lookup, thread, name, types))

    def run(self) -> None:
        """Blocks until no lookup is left. Under Locust, the pacer turns the loop instead."""
        while self.lookups:
            self.sweep()
            events = self.sockets.epoll.poll(max(0, min(self.next_deadline_s() - monotonic(), 1)), MAX_EVENTS)
            for descriptor, _ in events:
                self.read(descriptor)
            self.expire(monotonic())

    def on_readable(self, descriptor: int, callback: Callable[[], None]) -> None:
        self.callbacks[descriptor] = callback
        self.sockets.epoll.register(descriptor, select.EPOLLIN)

    def read(self, descriptor: int) -> None:
        """A descriptor may have been closed and reused since epoll named it, so readiness is only a hint."""
        if reader := self._readers.get(descriptor):
            self._deliver(*reader)
        elif callback := self.callbacks.get(descriptor):
            callback()
        else:
            self._discard_idle(descriptor)

    def _deliver(self, lookup: Lookup, channel: Channel) -> bool:
        events = channel.read()
        for event in events:
            if channel.sock is None:
                break
            if channel.tcp and isinstance(event, Broken):
                self.close(lookup, channel)
            lookup.receive(event)
        return bool(events)

    def _discard_idle(self, descriptor: int) -> None:
        for idle in self._idle.values():
            if descriptor in idle:
                try:
                    posix.read(descriptor, 1)
                except BlockingIOError:
                    return
                except OSError:
                    pass
                self.ignored_replies += 1
                idle.remove(descriptor)
                posix.close(descriptor)

    def ready_sockets(self, pod: int, channel: Channel) -> list[int]:
        return self._idle[pod, channel.server, channel.all_errors]

    def open(self, lookup: Lookup, channel: Channel) -> None:
        if channel.connected and not channel.tcp and (idle := self.ready_sockets(lookup.pod, channel)):
            channel.sock = adopt(idle.pop())
        else:
            channel.open(self.sockets, lookup.pod)
        self.attach(lookup, channel)

    def attach(self, lookup: Lookup, channel: Channel) -> None:
        assert channel.sock is not None
        self._readers[channel.sock.fileno()] = (lookup, channel)

    def close(self, lookup: Lookup, channel: Channel) -> None:
        sock, channel.sock = channel.sock, None
        if sock is not None:
            was_open = self._readers.pop(sock.fileno(), None)
            if self.reuse_sockets and was_open and channel.connected and not (channel.tcp or lookup.troubled):
                self.ready_sockets(lookup.pod, channel).append(sock.detach())
            else:
                sock.close()

    def watch_deadline(self, lookup: Lookup) -> None:
        if lookup.wait.deadline_s < monotonic() + 2 * SWEEP_S:
            self._set_timer(lookup)
        else:
            self.recently_active.add(lookup)

    def _set_timer(self, lookup: Lookup) -> None:
        if lookup.wait.deadline_s < float("inf"):
            heapq.heappush(self._timers, (lookup.wait.deadline_s, next(self._timer_numbers), lookup))

    def sweep(self) -> None:
        """Must be called every SWEEP_S."""
        for lookup in self.recently_active:
            self._set_timer(lookup)
        self.recently_active.clear()
        if len(self._timers) > 4 * len(self.lookups) + 1000:
            self._timers = [timer for timer in self._timers if timer[2].wait.deadline_s == timer[0]]
            heapq.heapify(self._timers)

    def next_deadline_s(self) -> float:
        return self._timers[0][0] if self._timers else float("inf")

    def expire(self, now_s: float) -> None:
        for _ in range(MAX_EVENTS):
            if not self._timers or self._timers[0][0] > now_s:
                return
            deadline_s, _, lookup = heapq.heappop(self._timers)
            self._read_backlog(lookup, deadline_s)
            if lookup.wait.deadline_s == deadline_s:
                lookup.time_out()

    def _read_backlog(self, lookup: Lookup, deadline_s: float) -> None:
        """A reply that waited through a pause of this process must not pass for a lost one."""
        for channel in tuple(lookup.channels):
            for _ in range(_MAX_BACKLOG):
                if lookup.wait.deadline_s != deadline_s or not channel.sock or not self._deliver(lookup, channel):
                    break

    def forget(self, lookup: Lookup) -> None:
        self.lookups.discard(lookup)
        self.recently_active.discard(lookup)

    def shut(self) -> None:
        """Abandons what is still under way."""
        for lookup in list(self.lookups):
            lookup.end()
        for idle in self._idle.values():
            while idle:
                posix.close(idle.pop())
        self.sockets.close()
