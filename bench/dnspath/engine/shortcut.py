"""The fast path: a healthy lookup follows the course that its state machine took before, without running it.

It knows nothing of any resolver, and hands a lookup back to the machine as soon as anything is new or late.
`launch` and `serve` are the generator's hot loop. They use plain tuples and bare descriptors, and keep system calls in
loops of their own: the kernel evicts the interpreter from the CPU's caches, so Python that runs between calls is slow.
"""

from __future__ import annotations

import _socket
import itertools
from collections.abc import Callable, Iterable
from errno import EAGAIN
from operator import itemgetter
from posix import close, read, write  # not from os, whose close gevent replaces with a slow, deferred one
from select import EPOLLIN
from time import monotonic
from typing import TYPE_CHECKING, Any

from dnspath.engine.courses import Courses, Edge, Step
from dnspath.engine.loop import SocketLoop
from dnspath.engine.replay import PastStep
from dnspath.engine.sockets import adopt, clear_error_queue
from dnspath.engine.tally import Tally, pack_row

if TYPE_CHECKING:
    from dnspath.engine.applications import Application
    from dnspath.engine.mix import Entry

Ids = tuple[bytes, bytes]
Events = tuple[tuple[float, bytes | int | None], ...]  # each a time, and a reply or an errno; None is no event
Past = tuple[tuple[Step, Ids, float, Events], ...]  # the steps so far: with their ids, when sent, and what came
Start = tuple["Entry | Edge", float, "Application", Past]  # what has the step to take, and when the lookup was due
Flight = tuple[Step, Ids, float, "Application", Past]
HandOver = Callable[["Entry", float, "Application", list[PastStep], _socket.socket | None], object]


class Shortcut:
    def __init__(self, loop: SocketLoop, tally: Tally, hand_over: HandOver) -> None:
        self.flights: dict[int, Flight] = {}  # oldest first; these three are by descriptor
        self._sent_s: dict[int, float] = {}
        self._halves: dict[int, tuple[float, bytes]] = {}  # a reply that came while its twin had not, and when
        self._slowest: list[tuple[float, float, int, float, Application, Past]] = []  # ended, and not yet recorded
        self.courses = Courses(loop, tally)
        self._loop, self._tally, self._hand_over = loop, tally, hand_over
        self._ids = itertools.cycle([(loop.next_id(), loop.next_id()) for _ in range(32768)])

    def launch(self, starts: Iterable[Start], count: int) -> None:
        """Sends each one's step. Sockets are made `count` at a time."""
        flights = self.flights
        outgoing = []
        for (origin, due_s, application, past), ids in zip(starts, self._ids):  # noqa: B905 (a keyword is slow)
            step = origin.step
            if step is None:
                self._hand_over(origin, due_s, application, [], None)  # type: ignore[arg-type]  # an Entry
                continue
            ready = step.ready[application.pod]
            if not ready:
                ready += self._loop.sockets.connect_many(application.pod, step.server, step.all_errors, count)
                if not ready:  # the machine will meet the same error, and knows what it means
                    self._give_up(step, due_s, application, past, None)
                    continue
            descriptor = ready.pop()
            flights[descriptor] = (step, ids, due_s, application, past)
            outgoing.append((descriptor, ids[0] + step.first, step.second and ids[1] + step.second))
        sent_s = self._sent_s
        for descriptor, first, second in outgoing:
            sent_s[descriptor] = monotonic()
            try:
                write(descriptor, first)
            except OSError as error:
                self.finish_sending(descriptor, 0, error.errno or 0)
                continue
            if second:
                try:
                    write(descriptor, second)
                except OSError as error:
                    self.finish_sending(descriptor, 1, error.errno or 0)

    def take_in(self, descriptor: int, flight: Flight, sent_s: float) -> bool:
        """A lookup that began in a wave. False if this machine has no room for it, and so it was dropped."""
        try:
            self._loop.sockets.epoll.register(descriptor, EPOLLIN)
        except OSError:
            close(descriptor)
            self._tally.skip("descriptors", flight[2])
            return False
        self.flights[descriptor], self._sent_s[descriptor] = flight, sent_s
        return True

    def finish_sending(self, descriptor: int, sent: int, number: int) -> None:
        """After `sent` queries, one met the error `number`. As in Lookup.send, a second query gets another try."""
        step, ids, *_ = self.flights[descriptor]
        if sent and step.second:
            try:
                write(descriptor, ids[1] + step.second)
            except OSError as error:
                number = error.errno or 0
            else:
                return
        self._release(descriptor, number, sent)

    def finish_reading(self, descriptor: int, replies: list[bytes], now_s: float) -> None:
        """Acts on what a wave had read of a lookup's replies."""
        if len(replies) == 1 + bool(self.flights[descriptor][0].second):
            self._judge([(descriptor, replies[0], replies[1] if replies[1:] else None, now_s)])
        elif replies:
            self._pause(descriptor, replies[0], EAGAIN)

    def serve(self, events: Iterable[tuple[int, int]]) -> None:
        flights, halves = self.flights, self._halves
        answered = []
        for descriptor, _ in events:
            flight = flights.get(descriptor)
            if flight is None:
                self._loop.read(descriptor)
                continue
            first = None
            try:
                first = halves[descriptor][1] if descriptor in halves else read(descriptor, 65535)
                second = read(descriptor, 65535) if flight[0].second else None
            except OSError as error:
                self._pause(descriptor, first, error.errno or 0)
            else:
                answered.append((descriptor, first, second, monotonic()))
        if answered:
            self._judge(answered)

    def _judge(self, answered: list[tuple[int, bytes, Any, float]]) -> None:
        flights, halves, sent_s = self.flights, self._halves, self._sent_s
        rows, trace_above_s, reuse_sockets = self._tally.rows, self._tally.trace_above_s, self._loop.reuse_sockets
        going_on: list[Start] = []
        spent = []
        for descriptor, first, second, now_s in answered:
            step, ids, due_s, application, past = flights.pop(descriptor)
            half = halves.pop(descriptor, None) if halves else None
            usual_first, usual_second, edge = step.usual
            if edge is None or first != ids[0] + usual_first or (step.second and second != ids[1] + usual_second):
                edge = self.courses.follow(step, ids, first, second)
            start_s = past[0][2] if past else sent_s[descriptor]
            if edge is not None and edge.step is None and now_s - start_s <= trace_above_s:
                rows += pack_row(due_s, start_s, now_s, application.number, edge.kind)
            else:
                past += ((step, ids, sent_s[descriptor], (half or (now_s, first), (now_s, second))),)
                if edge is None:
                    self._give_up(step, due_s, application, past, adopt(descriptor))
                    continue
                if edge.step is None:
                    self._slowest.append((now_s - start_s, now_s, edge.kind, due_s, application, past))
                else:
                    going_on.append((edge, due_s, application, past))
            if reuse_sockets:
                step.ready[application.pod].append(descriptor)
            else:
                spent.append(descriptor)
        for descriptor in spent:  # first, as glibc does, so that a lookup never holds two ports
            close(descriptor)
        if going_on:
            self.launch(going_on, len(going_on))

    def _pause(self, descriptor: int, first: bytes | None, number: int) -> None:
        """Reading stopped short: usually only because the second reply has not come yet."""
        step, ids, *_ = self.flights[descriptor]
        expected = False  # a socket that woke with nothing to read holds an error, which the machine will find
        if first is not None and descriptor not in self._halves:
            self._halves[descriptor] = (monotonic(), first)
            expected = self.courses.follow(step, ids, first, None) is not None
        if number != EAGAIN:
            self._release(descriptor, number)
        elif not expected:
            self._release(descriptor)

    def sweep(self, sent_before_s: float, most: int | None = None) -> bool:
        """The machine keeps the timers, so it takes over lookups that have waited a while. True if more may be left."""
        oldest = itertools.islice(self.flights, most)
        overdue = list(itertools.takewhile(lambda descriptor: self._sent_s[descriptor] < sent_before_s, oldest))
        for descriptor in overdue:
            self._release(descriptor)
        self._record_slowest()
        return len(overdue) == most

    def _record_slowest(self) -> None:
        """The machine lists their queries. That is put off, since slow replies come in crowds and would wait for it."""
        slowest, self._slowest = sorted(self._slowest, key=itemgetter(0), reverse=True), []
        for latency_s, end_s, kind, due_s, application, past in slowest:
            if latency_s > self._tally.trace_above_s:
                self._give_up(past[-1][0], due_s, application, past, None)
            else:
                self._tally.rows += pack_row(due_s, past[0][2], end_s, application.number, kind)

    def _release(self, descriptor: int, number: int | None = None, sent: int | None = None) -> None:
        """Gives up a step under way. `number` is its errno, and `sent` how many of its queries left, if not all."""
        step, ids, due_s, application, past = self.flights.pop(descriptor)
        sock = adopt(descriptor)
        events: Events = (self._halves.pop(descriptor),) if descriptor in self._halves else ()
        if number is not None:
            clear_error_queue(sock)
            events += ((monotonic(), number),)
        self._give_up(step, due_s, application, (*past, (step, ids, self._sent_s[descriptor], events)), sock, sent)

    def _give_up(
        self,
        step: Step,
        due_s: float,
        application: Application,
        past: Past,
        sock: _socket.socket | None,
        last_sent: int | None = None,
    ) -> None:
        steps = []
        for taken, ids, sent_s, events in past:
            used_ids = ids if taken.second else ids[:1]
            happened = [(time_s, event) for time_s, event in events if event is not None]
            steps.append(PastStep(sent_s, used_ids, len(used_ids), happened))
        if last_sent is not None:
            steps[-1] = steps[-1]._replace(sent=last_sent)
        self._hand_over(step.entry, due_s, application, steps, sock)
