"""One worker's load: starts lookups when they are due, and turns the socket loop. It never blocks."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Iterator
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from dnspath.engine import arrivals, waves
from dnspath.engine.applications import Application, Applications, Request
from dnspath.engine.loop import MAX_EVENTS, SWEEP_S, SocketLoop
from dnspath.engine.mix import entries
from dnspath.engine.sockets import Alarm
from dnspath.engine.tally import Tally
from dnspath.engine.target import Target
from dnspath.scenario.model import RunSpec

_STARTS_PER_TURN = 8  # replies wait while lookups start, and that wait would pass for latency
_STARTS_WHEN_BEHIND = 48
_BEHIND_S = 0.002
_LATEST_START_S = 1.0  # later than this, a lookup is skipped, so that a pause here is not followed by a flood
_END_GRACE_S = 0.1
_LATE_SWEEP_S = 0.01
_WINDOW = 64  # lookups kept in flight at `--rate max`, beside those that are stalling
_NEVER = float("inf")


class Pacer:
    """Call `turn` whenever the loop's epoll is readable, until it is `done`: the schedule over, the rest drained."""

    def __init__(
        self, spec: RunSpec, target: Target, loop: SocketLoop, tally: Tally, worker: int, workers: int
    ) -> None:
        self.applications = Applications(loop, tally, target, spec.pod, spec.seed)
        self.end_s = _NEVER
        self.done = self.stopped_early = self.cut_off = False
        self._sweeps = [0, 0]  # on time, and late
        self._spec, self._loop, self._tally = spec, loop, tally
        self._worker, self._workers = worker, workers
        self._entries = entries(spec.names, spec.pod)
        self._alarm = Alarm()
        loop.on_readable(self._alarm.descriptor, lambda: None)
        self._numbers = itertools.count(worker, workers)
        self._first = self._new_application()  # has the schedule until, and unless, a Locust user takes it
        self._unclaimed = [self._first]
        self._share_among([])
        self._waves, self._wave_turn = None, 0
        if loop.reuse_sockets and not loop.sockets.pods:
            self._waves = waves.Waves(loop, tally, self.applications, self._entries)
        self._start_s = self._sweep_s = 0.0
        self._drain_s = spec.load.drain_s
        self._flat_out: Iterator[NDArray[np.int64]] | None = None
        self._chunks: Iterator[arrivals.Arrivals] = iter(())
        self._due_s: list[float] = []
        self._chosen: NDArray[np.int64] = np.empty(0, np.int64)
        self._position = 0

    def _new_application(self) -> Application:
        number = next(self._numbers)
        return Application(number, number % (len(self._loop.sockets.pods) or 1))

    def join(self, *, shares_schedule: bool) -> Application:
        application = self._unclaimed.pop() if self._unclaimed else self._new_application()
        if shares_schedule:
            self._share_among([*self._sharing, application])
        return application

    def leave(self, application: Application) -> None:
        self._share_among([other for other in self._sharing if other is not application])

    def _share_among(self, applications: list[Application]) -> None:
        self._sharing = applications
        self._turns = itertools.cycle(applications or [self._first])
        numbers = [application.number for application in applications or [self._first]]
        self._users = np.resize(numbers, len(numbers) + waves.LARGEST)  # so that a wave's turns are one slice

    def begin(self, start_s: float) -> None:
        load, weights = self._spec.load, [entry.weight for entry in self._entries]
        self._start_s = self._sweep_s = start_s
        self.end_s = start_s + load.warmup_s + load.duration_s
        if weights and load.rate == "max":
            self._flat_out = arrivals.choices(weights, self._spec.seed, self._worker)
        elif weights:
            self._chunks = arrivals.schedule(load, weights, self._spec.seed, self._worker, self._workers)
            self._next_chunk()
        self._alarm.set(start_s)

    def stop(self, drain_s: float) -> None:
        """Ends the schedule now, if it has not ended, and gives lookups in flight at most `drain_s` more."""
        if self.done:
            return
        now_s = monotonic()
        self.stopped_early |= now_s < self.end_s
        self.end_s = min(self.end_s, now_s)
        self._drain_s = min(self._drain_s, now_s - self.end_s + drain_s)
        self._alarm.set(now_s)

    def turn(self) -> int:
        """Returns how many sockets were ready."""
        loop, shortcut = self._loop, self.applications.shortcut
        polled_s = monotonic()
        events = loop.sockets.epoll.poll(0, MAX_EVENTS)
        shortcut.serve(events)
        if self._waves:
            self._waves.read()
        if polled_s >= self._sweep_s:
            self._sweeps[polled_s - self._sweep_s > _LATE_SWEEP_S] += 1
            shortcut.sweep(polled_s - SWEEP_S)
            if self._waves:
                self._waves.sweep(polled_s - SWEEP_S)
            loop.sweep()
            self._sweep_s = polled_s + SWEEP_S
        if loop.next_deadline_s() <= polled_s:
            loop.expire(polled_s)
        now_s = monotonic()
        next_due_s = self._start_due(now_s) if self._flat_out is None else self._fill_window(self._flat_out, now_s)
        if now_s >= self.end_s and next_due_s == _NEVER:
            self.done = not self.in_flight or now_s >= self.end_s + self._drain_s
        if self._waves and self._waves.in_flight:
            next_due_s = min(next_due_s, polled_s + waves.READ_EVERY_S)
        self._alarm.set(min(next_due_s, self._sweep_s, loop.next_deadline_s()))
        return len(events)

    def _next_chunk(self) -> None:
        chunk = next((chunk for chunk in self._chunks if len(chunk.due_us)), None)
        self._position = 0
        self._due_s = (self._start_s + chunk.due_us / 1e6).tolist() if chunk else []
        self._chosen = chunk.choice if chunk else self._chosen[:0]

    def _start_due(self, now_s: float) -> float:
        """Returns when the next lookup is due."""
        due_s, first = self._due_s, self._position
        if not due_s or due_s[first] >= self.end_s:
            return _NEVER
        if due_s[first] > now_s:
            return due_s[first]
        too_late_s = self.end_s if now_s > self.end_s + _END_GRACE_S else now_s - _LATEST_START_S
        if due_s[first] <= too_late_s:
            last = bisect_right(due_s, too_late_s, first)
            for skipped_s in due_s[first:last]:
                self._tally.skip("behind", skipped_s)
        else:
            most = _STARTS_WHEN_BEHIND if now_s - due_s[first] > _BEHIND_S else _STARTS_PER_TURN
            last = bisect_right(due_s, min(now_s, self.end_s), first, min(first + most, len(due_s)))
            self._start(self._chosen[first:last], np.array(due_s[first:last]))
        self._position = last
        if last == len(due_s):
            self._next_chunk()
        return self._due_s[self._position] if self._due_s else _NEVER

    def _fill_window(self, chunks: Iterator[NDArray[np.int64]], now_s: float) -> float:
        if now_s >= self.end_s:
            return _NEVER
        if now_s < self._start_s:
            return self._start_s
        strained = self.applications.is_strained()
        if self._waves and self._waves.usable:
            count = waves.LARGEST if self._busy() <= waves.LARGEST else 0
        else:
            count = _WINDOW - busy if (busy := self._busy()) <= _WINDOW // 2 else 0  # each start has a fixed cost
        if strained:
            count = 1  # so that what ran out is counted
        if not count:
            return self.end_s
        if len(self._chosen) < count:
            self._chosen = next(chunks)
        chosen, self._chosen = self._chosen[:count], self._chosen[count:]
        self._start(chosen, np.full(count, now_s))
        return now_s + SWEEP_S if strained else now_s

    def _busy(self) -> int:
        """Lookups in flight, but for those that are stalling."""
        others = self.applications.system_calls + (self._waves.in_flight if self._waves else 0)
        return len(self.applications.shortcut.flights) + len(self._loop.recently_active) + others

    @property
    def in_flight(self) -> int:
        return self.applications.in_flight + (self._waves.in_flight if self._waves else 0)

    def _start(self, chosen: NDArray[np.int64], due_s: NDArray[np.float64]) -> None:
        applications, strained = self.applications, self.applications.is_strained()
        if self._waves and self._waves.usable and len(chosen) >= waves.SMALLEST and not strained:
            fit = self._waves.qualifies(chosen)
            if fit.all():
                if self._waves.launch(chosen, due_s, self._next_users(len(chosen))):
                    return
            elif fit.sum() >= waves.SMALLEST and self._waves.launch(
                chosen[fit], due_s[fit], self._next_users(fit.sum())
            ):
                chosen, due_s = chosen[~fit], due_s[~fit]
        starts = zip(map(self._entries.__getitem__, chosen.tolist()), due_s.tolist(), self._turns, itertools.repeat(()))
        if strained:
            for entry, time_s, application, _ in starts:
                applications.start(application, Request(entry, time_s, application.number))
        else:
            applications.shortcut.launch(starts, len(chosen))

    def _next_users(self, count: int) -> NDArray[np.int64]:
        first = self._wave_turn % (len(self._users) - waves.LARGEST)
        self._wave_turn = first + count
        return self._users[first : first + count]

    @property
    def is_often_late(self) -> bool:
        return self._sweeps[True] > 2 + 0.1 * sum(self._sweeps)

    def shut(self) -> None:
        self.done = True
        self.cut_off = self.in_flight > 0 and self._drain_s < self._spec.load.drain_s
        if self._waves:
            self._waves.sweep(_NEVER)
        self.applications.shut()
        self._alarm.close()
