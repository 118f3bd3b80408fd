"""Simulated applications: their threads, their caches, and the record of each lookup that they make."""

from __future__ import annotations

import itertools
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from dnspath.engine.lookup import Lookup
from dnspath.engine.loop import SocketLoop
from dnspath.engine.mix import Entry
from dnspath.engine.replay import PastStep, Replayed
from dnspath.engine.shortcut import Shortcut
from dnspath.engine.sockets import Exhausted
from dnspath.engine.system import Call, Threads
from dnspath.engine.tally import Tally
from dnspath.engine.target import Target
from dnspath.resolver.machine import Outcome, Resolver, Result, ThreadState
from dnspath.results.batch import Kind
from dnspath.scenario.pod import Pod
from dnspath.scenario.workload import UNIQUE, UNIQUE_LENGTH

MAX_IN_FLIGHT = 20_000  # bounds a worker's memory when a server goes silent
_MAX_CACHED = 10_000
_BACK_OFF_S = 0.01  # the kernel's search for a free port is slow when there is none

Listener = Callable[[Kind | None, Result | None, float], None]
"""Hears how a lookup ended and its latency in seconds. The kind is None if this machine kept it from running."""
_Key = tuple[str, tuple[int, ...], str]


@dataclass(slots=True)
class Thread(ThreadState):
    lookups: int = 0


@dataclass(slots=True)
class Request:
    entry: Entry
    due_s: float
    user: int
    listener: Listener | None = None


@dataclass(slots=True, eq=False)
class Application:
    """One Locust user's state."""

    number: int
    pod: int
    resolvers: dict[str, Resolver] = field(default_factory=dict)
    idle_threads: dict[str, deque[Thread]] = field(default_factory=dict)
    cache: dict[_Key, tuple[float, Result]] = field(default_factory=dict)
    joiners: dict[_Key, list[tuple[Request, float]]] = field(default_factory=dict)


class Applications:
    def __init__(self, loop: SocketLoop, tally: Tally, target: Target, pod: Pod, seed: int) -> None:
        self.shortcut = Shortcut(loop, tally, self.take_over)
        self._loop, self._tally, self._target, self._pod, self._seed = loop, tally, target, pod, seed
        self._resolvers: dict[str, Resolver] = {}
        self._threads: Threads | None = None
        self._unique_numbers = itertools.count(random.SystemRandom().getrandbits(4 * UNIQUE_LENGTH - 1))
        self._exhausted = ("", 0.0)  # what ran out, and until when to take it as still so
        self.cut_short = 0

    @property
    def system_calls(self) -> int:
        return len(self._threads.calls) if self._threads else 0

    @property
    def in_flight(self) -> int:
        return len(self._loop.lookups) + len(self.shortcut.flights) + self.system_calls

    def waiting_since(self, time_s: float) -> int:
        """How many lookups in flight began before then."""
        calls_s = self._threads.calls.values() if self._threads else ()
        return sum(lookup.start_s < time_s for lookup in self._loop.lookups) + sum(since < time_s for since in calls_s)

    def start(self, application: Application, request: Request) -> None:
        entry, now_s = request.entry, monotonic()
        name = entry.name
        if entry.unique:
            name = name.replace(UNIQUE, f"{next(self._unique_numbers):0{UNIQUE_LENGTH}x}")
        key = (name, entry.types, entry.profile)
        if (cached := application.cache.get(key)) and cached[0] > now_s:
            self._record(request, cached[1], now_s, now_s, cached=True)
        elif key in application.joiners:
            application.joiners[key].append((request, now_s))
        elif now_s < self._exhausted[1]:
            self._skip(request, self._exhausted[0])
        elif self._is_full():
            self._run_out_of("room_in_flight", request)
        elif entry.profile == "system":
            self._call_system(application, request, key)
        else:
            self._run_machine(application, request, key)

    def _resolver(self, application: Application, profile: str) -> Resolver:
        """Only a resolver that keeps state between lookups needs to be each application's own."""
        if profile not in application.resolvers:
            resolver = self._resolvers.get(profile)
            if resolver is None or not resolver.repeatable:
                resolver = self._resolvers[profile] = self._target.resolver(profile, self._seed + application.number)
            application.resolvers[profile] = resolver
            application.idle_threads[profile] = deque()
        return application.resolvers[profile]

    def _run_machine(self, application: Application, request: Request, key: _Key) -> None:
        resolver = self._resolver(application, request.entry.profile)
        idle_threads = application.idle_threads[request.entry.profile]
        thread = idle_threads.popleft() if idle_threads else Thread()
        serial = resolver.is_serial(thread)
        if resolver.merges_lookups:
            application.joiners[key] = []

        def on_done(lookup: Lookup) -> None:
            thread.lookups += 1
            if thread.lookups < self._pod.thread_lookups:
                idle_threads.append(thread)
            self._remember(application, key, request.entry, lookup.result)
            self._finish(request, lookup, serial=serial)
            for joiner, joined_s in application.joiners.pop(key, ()):
                if lookup.exhausted:
                    self._skip(joiner, lookup.exhausted)
                else:
                    self._record(
                        joiner, lookup.result, joined_s, lookup.end_s, cached=True, stalled=lookup.timeouts > 0
                    )

        self._loop.start(resolver, thread, key[0], key[1], on_done, application.pod)

    def take_over(
        self, entry: Entry, due_s: float, application: Application, steps: list[PastStep], sock: Any
    ) -> Lookup | None:
        """Runs the machine for a lookup that a faster path began, or could not begin."""
        request = Request(entry, due_s, application.number)
        if not steps:
            self.start(application, request)
            return None
        lookup = Replayed(self._loop, application.pod, lambda done: self._finish(request, done))
        self._loop.lookups.add(lookup)
        lookup.catch_up(self._resolvers[entry.profile].lookup(lookup, Thread(), entry.name, entry.types), steps, sock)
        return lookup

    def is_strained(self) -> bool:
        """While true, the fast path must not be used: only `start` keeps the limits."""
        return self._is_full() or monotonic() < self._exhausted[1]

    def _is_full(self) -> bool:
        return len(self._loop.lookups) + len(self.shortcut.flights) >= MAX_IN_FLIGHT

    def _finish(self, request: Request, lookup: Lookup, *, serial: bool = False) -> None:
        if lookup.exhausted:
            self.cut_short += bool(lookup.sent)
            self._run_out_of(lookup.exhausted, request)
            return
        entry = request.entry
        stalled = lookup.timeouts > 0
        kind = self._record(
            request, lookup.result, lookup.start_s, lookup.end_s, lookup, stalled=stalled, serial=serial
        )
        pod, resolver = self._pod, self._resolvers[entry.profile]
        stateless = pod.thread_lookups == 1 and not pod.cache_s and not pod.negative_cache_s
        plain = resolver.repeatable and not (resolver.merges_lookups or serial or entry.unique or request.listener)
        if stateless and plain and lookup.result:
            self.shortcut.courses.learn(entry, lookup, kind)

    def _call_system(self, application: Application, request: Request, key: _Key) -> None:
        if self._threads is None:
            self._threads = Threads(self._loop.sockets, self._target.shortest_timeout_s(), self._pod.thread_lookups)
            self._loop.on_readable(self._threads.descriptor, self._threads.finish_calls)
        asked_s, timeout_s = monotonic(), self._threads.timeout_s

        def on_done(call: Call | None) -> None:
            if call is None:
                now_s = monotonic()
                self._record(request, None, asked_s, now_s, stalled=now_s - asked_s >= timeout_s)
            else:
                self._remember(application, key, request.entry, call.result)
                self._record(request, call.result, call.start_s, call.end_s, stalled=call.stalled)

        try:
            self._threads.start(key[0], key[1], application.pod, on_done)
        except Exhausted as trouble:
            self._run_out_of(str(trouble), request)

    def _remember(self, application: Application, key: _Key, entry: Entry, result: Result | None) -> None:
        if result is None or entry.unique:
            return
        not_found = result.outcome in (Outcome.NXDOMAIN, Outcome.NODATA)
        life_s = self._pod.cache_s if result.outcome == Outcome.ANSWER else self._pod.negative_cache_s * not_found
        if life_s:
            if key not in application.cache and len(application.cache) >= _MAX_CACHED:
                del application.cache[next(iter(application.cache))]
            application.cache[key] = (monotonic() + life_s, result)

    def _run_out_of(self, cause: str, request: Request) -> None:
        self._exhausted = (cause, monotonic() + _BACK_OFF_S)
        self._skip(request, cause)

    def _skip(self, request: Request, cause: str) -> None:
        self._tally.skip(cause, request.due_s)
        if request.listener:
            request.listener(None, None, 0)

    def _record(
        self,
        request: Request,
        result: Result | None,
        start_s: float,
        end_s: float,
        lookup: Lookup | None = None,
        *,
        stalled: bool = False,
        serial: bool = False,
        cached: bool = False,
    ) -> Kind:
        entry, sent = request.entry, lookup.sent if lookup else []
        outcome, failed = entry.judge(result) if result else ("abandoned", True)
        costs: tuple[int | None, int | None, int | None] = (None, None, None)
        if entry.profile != "system":
            costs = (len(sent), sum(query.retransmit for query in sent), len(lookup.channels) if lookup else 0)
        kind = Kind(
            entry.name,
            entry.name_class,
            entry.types_text,
            entry.profile,
            outcome,
            failed,
            stalled,
            serial,
            cached,
            *costs,
        )
        self._tally.add(request.due_s, start_s, end_s, request.user, kind, sent)
        if request.listener:
            request.listener(kind, result, end_s - start_s)
        return kind

    def shut(self) -> None:
        """Abandons the lookups under way; they count as failed."""
        self.shortcut.sweep(float("inf"))
        if self._threads:
            self._threads.shut()
        self._loop.shut()
