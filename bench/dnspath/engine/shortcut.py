"""The fast path: a healthy lookup follows the course that its state machine took before, without running it.

It knows nothing of any resolver, and hands a lookup back to the machine as soon as anything is new or late.
`launch` and `serve` are the generator's hot loop: they use plain tuples and call as little as they can.
"""

from __future__ import annotations

import _socket
import itertools
from collections.abc import Callable, Iterable
from os import read, write
from time import monotonic
from typing import TYPE_CHECKING, Any

from dnspath.engine.courses import Courses, Edge, Step
from dnspath.engine.loop import SocketLoop
from dnspath.engine.replay import PastStep
from dnspath.engine.sockets import clear_error_queue
from dnspath.engine.tally import Tally, pack_row

if TYPE_CHECKING:
    from dnspath.engine.applications import Application
    from dnspath.engine.mix import Entry

Ids = tuple[bytes, bytes]
Events = tuple[tuple[float, bytes | int | None], ...]  # each a time, and a reply or an errno; None is no event
Past = tuple[tuple[Step, Ids, float, Events], ...]  # the steps so far: with their ids, when sent, and what came
Start = tuple["Entry | Edge", float, "Application", Past]  # what has the step to take, and when the lookup was due
Flight = tuple[Step, _socket.socket, Ids, float, float, "Application", Past, Events]
HandOver = Callable[["Entry", float, "Application", list[PastStep], _socket.socket | None], object]


class Shortcut:
    def __init__(self, loop: SocketLoop, tally: Tally, hand_over: HandOver) -> None:
        self.flights: dict[int, Flight] = {}  # by descriptor
        self.courses = Courses(loop, tally)
        self._loop, self._tally, self._hand_over = loop, tally, hand_over
        self._next_ids = itertools.cycle([(loop.next_id(), loop.next_id()) for _ in range(32768)]).__next__

    def launch(self, starts: Iterable[Start], count: int) -> None:
        """Sends each one's step. Sockets are made `count` at a time, which is faster than between the sends."""
        flights, next_ids = self.flights, self._next_ids
        for origin, due_s, application, past in starts:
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
            sock = ready.pop()
            descriptor, ids = sock.fileno(), next_ids()
            sent_s = monotonic()
            sent = 0
            try:
                write(descriptor, ids[0] + step.first)
                if step.second:
                    sent = 1
                    try:
                        write(descriptor, ids[1] + step.second)
                    except OSError:
                        write(descriptor, ids[1] + step.second)  # as in Lookup.send
            except OSError as error:
                clear_error_queue(sock)
                past += ((step, ids, sent_s, ((monotonic(), error.errno),)),)
                self._give_up(step, due_s, application, past, sock, last_sent=sent)
            else:
                flights[descriptor] = (step, sock, ids, sent_s, due_s, application, past, ())

    def serve(self, events: Iterable[tuple[int, int]]) -> None:
        take, rows, trace_above_s = self.flights.pop, self._tally.rows, self._tally.trace_above_s
        reuse_sockets = self._loop.reuse_sockets
        going_on: list[Start] = []
        for descriptor, _ in events:
            flight = take(descriptor, None)
            if flight is None:
                self._loop.read(descriptor)
                continue
            step, sock, ids, sent_s, due_s, application, past, half = flight
            first: Any = None
            try:
                first = half[0][1] if half else read(descriptor, 65535)
                second = read(descriptor, 65535) if step.second else None
            except OSError as error:
                self._pause(descriptor, flight, first, error)
                continue
            now_s = monotonic()
            usual_first, usual_second, edge = step.usual
            if edge is None or first != ids[0] + usual_first or (step.second and second != ids[1] + usual_second):
                edge = self.courses.follow(step, ids, first, second)
            start_s = past[0][2] if past else sent_s
            if edge is not None and edge.step is None and now_s - start_s <= trace_above_s:
                rows += pack_row(due_s, start_s, now_s, application.number, edge.kind)
            else:
                past += ((step, ids, sent_s, (half[0] if half else (now_s, first), (now_s, second))),)
                if edge is None or edge.step is None:  # unknown, or one of the slowest, whose queries are kept
                    self._give_up(step, due_s, application, past, sock)
                    continue
                going_on.append((edge, due_s, application, past))
            if reuse_sockets:
                step.ready[application.pod].append(sock)
            else:
                sock.close()
        if going_on:
            self.launch(going_on, len(going_on))

    def _pause(self, descriptor: int, flight: Flight, first: bytes | None, error: OSError) -> None:
        """Reading stopped short: usually only because the second reply has not come yet."""
        step, sock, ids, sent_s, due_s, application, past, events = flight
        if first is not None and not events:
            events = ((monotonic(), first),)
        if not isinstance(error, BlockingIOError):
            clear_error_queue(sock)
            events += ((monotonic(), error.errno),)
        elif first is None or self.courses.follow(step, ids, first, None):
            self.flights[descriptor] = (step, sock, ids, sent_s, due_s, application, past, events)
            return
        self._give_up(step, due_s, application, (*past, (step, ids, sent_s, events)), sock)

    def sweep(self, sent_before_s: float) -> None:
        """The machine keeps the timers, so it takes over every lookup that has waited a while."""
        for descriptor, (step, sock, ids, sent_s, due_s, application, past, events) in list(self.flights.items()):
            if sent_s < sent_before_s:
                del self.flights[descriptor]
                self._give_up(step, due_s, application, (*past, (step, ids, sent_s, events)), sock)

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
