"""The fast path: a healthy lookup follows the course that its state machine took before, without running it.

It knows nothing of any resolver. It learns from finished lookups which queries follow which replies, and hands a
lookup back to the machine as soon as anything is new or late. `begin` and `serve` are the generator's hot loop.
"""

from __future__ import annotations

import _socket
import itertools
import select
import socket
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

from dnspath.engine.lookup import Lookup
from dnspath.engine.loop import SocketLoop
from dnspath.engine.mix import Entry
from dnspath.engine.replay import PastStep
from dnspath.engine.sockets import clear_error_queue, family_of, socket_address
from dnspath.engine.tally import Tally
from dnspath.engine.trace import Sent
from dnspath.resolver.message import read_reply
from dnspath.results.batch import Kind

_MAX_EDGES = 40_000  # bounds the memory that a long name list can take
_MAX_SPELLINGS = 40_000
_DATAGRAM = int(socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

Replies = dict[Hashable, "Edge"]
"""What may come next: by a reply's meaning, and by each spelling of it that has been seen, without its id."""


@dataclass(slots=True)
class Step:
    """One socket, and the queries that leave it together."""

    address: tuple[Any, ...]
    family: int
    options: list[tuple[int, int, int]]
    idle: list[list[_socket.socket]] | None  # for each pod, when sockets are reused
    first: bytes  # without its id
    second: bytes | None
    replies: Replies = field(default_factory=dict)


class Edge(NamedTuple):
    query: int  # which of the step's queries the reply answers
    replies: Replies | None  # if the other is still to come
    step: Step | None  # if the search goes on
    kind: int  # if the lookup ends


class Flight:
    __slots__ = ("due_s", "entry", "ids", "log", "pod", "replies", "sock", "step", "user")
    due_s: float
    entry: Entry
    user: int
    pod: int
    log: list[Any]  # pairs of a time and then a Step with its ids, a reply, or an errno
    sock: _socket.socket | None
    step: Step
    ids: tuple[bytes, bytes]
    replies: Replies


class Shortcut:
    def __init__(self, loop: SocketLoop, tally: Tally, hand_over: Callable[[Flight, list[PastStep]], None]) -> None:
        self.flights: dict[int, Flight] = {}  # by descriptor
        self._loop, self._sockets, self._tally = loop, loop.sockets, tally
        self._hand_over = hand_over
        self._next_ids = itertools.cycle([(loop.next_id(), loop.next_id()) for _ in range(32768)]).__next__
        self._edges = 0
        self._spellings: list[tuple[Replies, bytes]] = []

    def begin(self, entry: Entry, step: Step, due_s: float, user: int, pod: int) -> None:
        flight = Flight()
        flight.entry, flight.due_s = entry, due_s
        flight.user, flight.pod = user, pod
        flight.log = []
        self._send(flight, step)

    def _send(self, flight: Flight, step: Step) -> None:
        if step.idle and (idle := step.idle[flight.pod]):
            sock = idle.pop()
            descriptor = sock.fileno()
        else:
            sockets = self._sockets
            if flight.pod != sockets.current_pod:
                sockets.enter(flight.pod)
            flight.sock = None
            try:
                sock = flight.sock = _socket.socket(step.family, _DATAGRAM)
                descriptor = sock.fileno()
                for option in step.options:
                    sock.setsockopt(*option)
                sock.connect(step.address)
                sockets.epoll.register(descriptor, select.EPOLLIN)
            except OSError:
                descriptor = -1
            if not 0 <= descriptor <= sockets.highest_descriptor:
                if flight.sock:
                    flight.sock.close()
                flight.sock = None
                self._give_up(flight)  # the machine will meet the same error, and knows what it means
                return
        ids = flight.ids = self._next_ids()
        flight.sock, flight.step, flight.replies = sock, step, step.replies
        flight.log += (monotonic(), (step, ids))
        sent = 0
        try:
            sock.send(ids[0] + step.first)
            if step.second:
                sent = 1
                try:
                    sock.send(ids[1] + step.second)
                except OSError:
                    sock.send(ids[1] + step.second)  # as in Lookup.send
        except OSError as error:
            clear_error_queue(sock)
            flight.log += (monotonic(), error.errno)
            self._give_up(flight, last_sent=sent)
        else:
            self.flights[descriptor] = flight

    def serve(self, events: Iterable[tuple[int, int]]) -> None:
        flights, tally, record = self.flights, self._tally, self._tally.rows.extend
        for descriptor, _ in events:
            flight = flights.get(descriptor)
            if flight is None:
                self._loop.read(descriptor)
                continue
            sock = flight.sock
            assert sock is not None
            try:
                data = sock.recv(65535)
            except BlockingIOError:
                continue
            except OSError as error:
                clear_error_queue(sock)
                flight.log += (monotonic(), error.errno)
                self._give_up(flights.pop(descriptor))
                continue
            now_s = monotonic()
            log = flight.log
            log += (now_s, data)
            edge = flight.replies.get(data[2:]) or self._find_by_meaning(flight.replies, data)
            if edge is None or data[:2] != flight.ids[edge[0]]:
                self._give_up(flights.pop(descriptor))
                continue
            _, replies, step, kind = edge
            if replies is not None:
                flight.replies = replies
                continue
            del flights[descriptor]
            if idle := flight.step.idle:
                idle[flight.pod].append(sock)
            else:
                sock.close()
            if step is not None:
                self._send(flight, step)
            elif now_s - log[0] <= tally.trace_above_s:
                record((flight.due_s, log[0], now_s, flight.user, kind))
            else:  # one of the slowest: the machine's record has its queries
                flight.sock = None
                self._give_up(flight)

    def sweep(self, sent_before_s: float) -> None:
        """The machine keeps the timers, so it takes over every lookup that has waited a while."""
        for descriptor in [number for number, flight in self.flights.items() if flight.log[0] < sent_before_s]:
            self._give_up(self.flights.pop(descriptor))

    def _give_up(self, flight: Flight, last_sent: int | None = None) -> None:
        steps: list[PastStep] = []
        for time_s, event in zip(flight.log[::2], flight.log[1::2], strict=True):
            if isinstance(event, tuple):
                ids = event[1] if event[0].second else event[1][:1]
                steps.append(PastStep(time_s, ids, len(ids), []))
            else:
                steps[-1].events.append((time_s, event))
        if last_sent is not None:
            steps[-1] = steps[-1]._replace(sent=last_sent)
        self._hand_over(flight, steps)

    def _find_by_meaning(self, replies: Replies, data: bytes) -> Edge | None:
        """A cache counts its TTLs down, so one reply has many spellings."""
        edge = replies.get(_meaning(data))
        if edge is not None and len(data) <= 512:
            if len(self._spellings) >= _MAX_SPELLINGS:
                for known, spelling in self._spellings:
                    known.pop(spelling, None)
                self._spellings.clear()
            replies[data[2:]] = edge
            self._spellings.append((replies, data[2:]))
        return edge

    def learn(self, entry: Entry, lookup: Lookup, kind: Kind) -> None:
        """Adds a finished lookup's course, if it was plain: one socket at a time, one reply for each query."""
        groups = [list(group) for _, group in itertools.groupby(lookup.sent, key=lambda sent: sent.socket)]
        if self._edges >= _MAX_EDGES or not _was_plain(lookup, groups):
            return
        steps = [self._step(lookup, group) for group in groups]
        step = entry.first_step = entry.first_step or steps[0]
        for group, following in zip(groups, [*steps[1:], None], strict=True):
            replies = step.replies
            arrived = sorted(enumerate(group), key=lambda pair: pair[1].reply_s or 0)
            for query, sent in arrived:
                assert isinstance(sent.reply, bytes)
                meaning = _meaning(sent.reply)
                if meaning not in replies:
                    self._edges += 1
                    if sent is not arrived[-1][1]:
                        replies[meaning] = Edge(query, {}, None, -1)
                    else:
                        replies[meaning] = Edge(
                            query, None, following, -1 if following else self._tally.lasting_kind(kind)
                        )
                edge = replies[meaning]
                replies = edge.replies if edge.replies is not None else {}
            step = edge.step or step

    def _step(self, lookup: Lookup, group: Sequence[Sent]) -> Step:
        channel = lookup.channels[group[0].socket - 1]
        family = family_of(channel.server)
        pods = range(len(self._sockets.pods) or 1)
        return Step(
            address=socket_address(channel.server),
            family=family,
            options=self._sockets.options(family, all_errors=channel.all_errors),
            idle=[self._loop.idle_sockets(pod, channel) for pod in pods] if self._loop.reuse_sockets else None,
            first=group[0].message[2:],
            second=group[1].message[2:] if len(group) > 1 else None,
        )


def _meaning(data: bytes) -> Hashable:
    """All that a resolver acts on in a reply that ends a query. None for any other."""
    reply = read_reply(data)
    if reply is None or reply.truncated or reply.rcode not in (0, 3):
        return None
    return data[2:12], reply.qname, reply.qtype, frozenset(reply.addresses)


def _was_plain(lookup: Lookup, groups: list[list[Sent]]) -> bool:
    if lookup.troubled or not groups or len(groups) != len(lookup.channels):
        return False
    if any(channel.tcp or not channel.connected for channel in lookup.channels):
        return False
    if lookup.ids != [int.from_bytes(sent.message[:2]) for sent in lookup.sent]:
        return False
    previous_end_s = 0.0
    for group in groups:
        if len(group) > 2 or not all(isinstance(sent.reply, bytes) and _meaning(sent.reply) for sent in group):
            return False
        replies_s = [sent.reply_s or 0 for sent in group]
        if group[0].time_s < previous_end_s or group[-1].time_s > min(replies_s):
            return False
        previous_end_s = max(replies_s)
    return True
