"""One worker's load: says when lookups start, and turns the socket loop. It never blocks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from dnspath.engine import arrivals, waves
from dnspath.engine.applications import Applications
from dnspath.engine.fresh_waves import FreshWaves
from dnspath.engine.loop import MAX_EVENTS, SWEEP_S, SocketLoop
from dnspath.engine.mix import entries
from dnspath.engine.sockets import Alarm
from dnspath.engine.starter import Starter
from dnspath.engine.tally import Tally
from dnspath.engine.target import Target
from dnspath.scenario.model import RunSpec

_STARTING_S = 0.0002  # in each turn: replies wait while lookups start, and that wait would pass for latency
_STARTING_WHEN_BEHIND_S = 0.001
_MOST_STARTS = 64
_BEHIND_S = 0.002
_LATEST_START_S = 1.0  # later than this, a lookup is skipped, so that a pause here is not followed by a flood
_END_GRACE_S = 0.1
_LATE_SWEEP_S = 0.01
_HOLD_S = 0.5  # how long the fast path waits for a reply: half of glibc's shortest timeout
_HANDED_OVER_PER_TURN = _MOST_STARTS + 1  # more than can start in one, so that none is left waiting past its timeout
_WINDOW = 96  # lookups in flight at `--rate max`, beside those stalling; a default receive buffer holds their queries
_LONGEST_TURN_S = 0.008  # at `--rate max`
_NEVER = float("inf")


class Pacer:
    """Call `turn` whenever the loop's epoll is readable, until it is `done`: the schedule over, the rest drained."""

    def __init__(
        self, spec: RunSpec, target: Target, loop: SocketLoop, tally: Tally, worker: int, workers: int
    ) -> None:
        self.applications = Applications(loop, tally, target, spec.pod, spec.seed)
        mix = entries(spec.names, spec.pod)
        self.starter = Starter(self.applications, mix, loop, tally, worker, workers)
        self._weights, self._waves = [entry.weight for entry in mix], self.starter.waves
        self.end_s = _NEVER
        self.done = self.stopped_early = self.cut_off = False
        self._sweeps = [0, 0]  # on time, and late
        self._spec, self._loop, self._tally = spec, loop, tally
        self._worker, self._workers = worker, workers
        self._alarm = Alarm()
        loop.on_readable(self._alarm.descriptor, lambda: None)
        self._start_s = self._sweep_s = 0.0
        self._start_cost_s = _STARTING_S  # of one lookup, in the latest turn
        self._ramp = 1
        self._drain_s = spec.load.drain_s
        self._flat_out: Iterator[NDArray[np.int64]] | None = None
        self._chunks: Iterator[arrivals.Arrivals] = iter(())
        self._due_s: list[float] = []

    def begin(self, start_s: float) -> None:
        load, weights = self._spec.load, self._weights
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
            self._sweep(polled_s)
        if loop.next_deadline_s() <= polled_s:
            loop.expire(polled_s)
        now_s = monotonic()
        if len(events) == MAX_EVENTS and now_s < self.end_s:
            next_due_s = now_s  # replies come first: a late start is owned as lag, but a late read passes for latency
        elif self._flat_out is None:
            next_due_s = self._start_due(now_s)
        else:
            next_due_s = self._fill_window(self._flat_out, now_s)
        if now_s >= self.end_s and next_due_s == _NEVER:
            self.done = not self.starter.in_flight or now_s >= self.end_s + self._drain_s
        if self._waves and self._waves.in_flight:
            next_due_s = min(next_due_s, polled_s + waves.READ_EVERY_S)
        self._alarm.set(min(next_due_s, self._sweep_s, loop.next_deadline_s()), now_s)
        return len(events)

    def _sweep(self, now_s: float) -> None:
        self._sweeps[now_s - self._sweep_s > _LATE_SWEEP_S] += 1
        hold_s = _HOLD_S if self._flat_out is None else SWEEP_S  # a stalling lookup must soon leave the window
        more_left = self.applications.shortcut.sweep(now_s - hold_s, _HANDED_OVER_PER_TURN)
        if self._waves:
            self._waves.sweep(now_s - SWEEP_S)
        self._loop.sweep()
        self._sweep_s = now_s if more_left else now_s + SWEEP_S

    def _next_chunk(self) -> None:
        chunk = next((chunk for chunk in self._chunks if len(chunk.due_us)), None)
        self._due_s = (self._start_s + chunk.due_us / 1e6).tolist() if chunk else []
        if chunk:
            self.starter.queue(chunk.choice)

    def _start_due(self, now_s: float) -> float:
        """Returns when the next lookup is due."""
        due_s, first = self._due_s, self.starter.position
        if not due_s or due_s[first] >= self.end_s:
            return _NEVER
        if due_s[first] > now_s:
            return due_s[first]
        too_late_s = self.end_s if now_s > self.end_s + _END_GRACE_S else now_s - _LATEST_START_S
        if due_s[first] <= too_late_s:
            last = bisect_right(due_s, too_late_s, first)
            for skipped_s in due_s[first:last]:
                self._tally.skip("behind", skipped_s)
            self.starter.position = last
        else:
            most = self._most_starts(behind=now_s - due_s[first] > _BEHIND_S)
            last = bisect_right(due_s, min(now_s, self.end_s), first, min(first + most, len(due_s)))
            self.starter.start(due_s[first:last], strained=self.applications.is_strained())
            self._start_cost_s = (monotonic() - now_s + 1e-6) / (last - first)
        if last == len(due_s):
            self._next_chunk()
        return self._due_s[self.starter.position] if self._due_s else _NEVER

    def _most_starts(self, *, behind: bool) -> int:
        if behind and self._waves and self._waves.usable:
            return _MOST_STARTS
        return min(_MOST_STARTS, 1 + int((_STARTING_WHEN_BEHIND_S if behind else _STARTING_S) / self._start_cost_s))

    def _fill_window(self, chunks: Iterator[NDArray[np.int64]], now_s: float) -> float:
        if now_s >= self.end_s:
            return _NEVER
        if now_s < self._start_s:
            return self._start_s
        strained = self.applications.is_strained()
        busy = self.starter.busy()
        if self._waves and self._waves.usable:
            count = self._waves.size(busy)
        else:
            count = _WINDOW - busy if busy <= _WINDOW // 2 else 0  # each start has a fixed cost
        if strained:
            count = 1  # so that what ran out is counted
        if not count:
            return self.end_s
        self._ramp = min(2 * self._ramp, waves.LARGEST)  # so that few start before the fast path has learned
        count = min(count, self._ramp)
        if count > self.starter.left:
            self.starter.queue(next(chunks))
        self.starter.start([now_s] * count, strained=strained)
        if isinstance(self._waves, FreshWaves) and not strained:
            self.starter.repeat_waves(self._waves, min(now_s + _LONGEST_TURN_S, self.end_s))
        return now_s + SWEEP_S if strained else now_s

    @property
    def is_often_late(self) -> bool:
        return self._sweeps[True] > 2 + 0.1 * sum(self._sweeps)

    def shut(self) -> None:
        self.done = True
        self.cut_off = self.starter.in_flight > 0 and self._drain_s < self._spec.load.drain_s
        if self._waves:
            self._waves.sweep(_NEVER)
        self.applications.shut()
        self._alarm.close()
