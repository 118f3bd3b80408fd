"""Starting lookups, each for the application whose turn it is, and on the fastest path that suits it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from dnspath.engine.applications import Application, Applications, Request
from dnspath.engine.fresh_waves import FreshWaves
from dnspath.engine.loop import SocketLoop
from dnspath.engine.mix import Entry
from dnspath.engine.shared_waves import SharedWaves
from dnspath.engine.tally import Tally
from dnspath.engine.waves import LARGEST, SMALLEST, Waves

_NO_PAST = itertools.repeat(())


class Starter:
    """`queue` says which lookups come next, and `start` starts them from `position` on."""

    def __init__(
        self,
        applications: Applications,
        entries: list[Entry],
        loop: SocketLoop,
        tally: Tally,
        worker: int,
        workers: int,
    ) -> None:
        kind = SharedWaves if loop.reuse_sockets else FreshWaves
        self.waves: Waves | None = None if loop.sockets.pods else kind(loop, tally, applications, entries)
        self._applications, self._loop = applications, loop
        self._entries = np.array(entries, object)
        self._numbers = itertools.count(worker, workers)
        self._first = self._new_application()  # has the schedule until, and unless, a Locust user takes it
        self._unclaimed = [self._first]
        self._share_among([])
        self._wave_turn = 0
        self.queue(np.empty(0, np.int64))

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
        self._users = np.resize(numbers, len(numbers) + LARGEST)  # so that a wave's turns are one slice

    def queue(self, choices: NDArray[np.int64]) -> None:
        self._choices, self.position = choices, 0
        self._chosen: list[Entry] = self._entries.take(choices).tolist()  # waves want numbers, and the rest entries

    @property
    def left(self) -> int:
        return len(self._chosen) - self.position

    def busy(self) -> int:
        """Lookups in flight, but for those that are stalling."""
        others = self._applications.system_calls + (self.waves.in_flight if self.waves else 0)
        return len(self._applications.shortcut.flights) + len(self._loop.recently_active) + others

    @property
    def in_flight(self) -> int:
        return self._applications.in_flight + (self.waves.in_flight if self.waves else 0)

    def start(self, due_s: list[float], *, strained: bool) -> None:
        """One lookup for each time. While `strained`, all go to their state machines, which keep the limits."""
        first, self.position = self.position, self.position + len(due_s)
        chosen = self._chosen[first : self.position]
        if self.waves and self.waves.usable and len(chosen) >= SMALLEST and not strained:
            left = self._start_wave(self.waves, self._choices[first : self.position], np.array(due_s))
            chosen, due_s = [chosen[index] for index in left], [due_s[index] for index in left]
        starts = zip(chosen, due_s, self._turns, _NO_PAST)  # noqa: B905
        if strained:
            for entry, time_s, application, _ in starts:
                self._applications.start(application, Request(entry, time_s, application.number))
        elif chosen:
            self._applications.shortcut.launch(starts, len(chosen))

    def repeat_waves(self, sender: FreshWaves, until_s: float) -> None:
        """Wave after wave while nothing else is in flight, which saves turns of the loop."""
        while sender.in_flight and not self._applications.in_flight and self.left >= LARGEST and monotonic() < until_s:
            sender.read()
            choices = self._choices[self.position : self.position + LARGEST]
            if self._applications.in_flight or not (sender.usable and sender.qualifies(choices).all()):
                return
            if sender.launch(choices, np.full(LARGEST, monotonic()), self._next_users(LARGEST)):
                self.position += LARGEST

    def _start_wave(self, sender: Waves, choices: NDArray[np.int64], due_s: NDArray[np.float64]) -> Sequence[int]:
        """Returns the positions of the lookups that it left."""
        fit = sender.qualifies(choices)
        if fit.all():
            if sender.launch(choices, due_s, self._next_users(len(fit))):
                return ()
        elif fit.sum() >= SMALLEST and sender.launch(choices[fit], due_s[fit], self._next_users(fit.sum())):
            return np.flatnonzero(~fit).tolist()
        return range(len(fit))

    def _next_users(self, count: int) -> NDArray[np.int64]:
        first = self._wave_turn % (len(self._users) - LARGEST)
        self._wave_turn = first + count
        return self._users[first : first + count]
