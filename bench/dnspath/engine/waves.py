"""Lookups that are due together go as a wave: numpy builds, checks and records them, with no Python for each.

Only names that end at their first step, with the same replies as last time, qualify.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnspath.engine.applications import Applications
from dnspath.engine.courses import Step
from dnspath.engine.datagrams import MOST, SLOT_BYTES, Datagrams
from dnspath.engine.loop import SocketLoop
from dnspath.engine.mix import Entry
from dnspath.engine.tally import FIELDS, Tally

SMALLEST, LARGEST = 16, MOST // 2  # in lookups
READ_EVERY_S = 0.00005
_MAX_ENTRIES = 4096
_ADMITTED_PER_SWEEP = 64
_IDS = np.arange(65536).astype(">u2")
Array = NDArray[Any]


class Waves(ABC):
    """What the two kinds share: the entries that qualify, with their queries and the replies that they should get."""

    def __init__(self, loop: SocketLoop, tally: Tally, applications: Applications, entries: list[Entry]) -> None:
        self.in_flight = 0
        self._loop, self._tally, self._applications, self._entries = loop, tally, applications, entries
        self._out, self._in = Datagrams(receiving=False), Datagrams(receiving=True)
        self._step: Step | None = None  # any that qualifies; they all use the same sockets
        self._paused_until_s = 0.0
        self._next_id = 0
        size = min(len(entries), _MAX_ENTRIES)
        self._candidates = itertools.cycle(range(size))
        self._kinds, self._counts = np.full((2, len(entries)), -1)
        # For each entry and each of its two queries. One that is not asked has length 0.
        self._queries, self._replies = np.zeros((2, size, 2, SLOT_BYTES), np.uint8)
        self._query_bytes, self._reply_bytes = np.zeros((2, size, 2), np.uint32)

    @property
    def usable(self) -> bool:
        return self._step is not None

    def qualifies(self, chosen: Array) -> Array:
        fit: Array = self._kinds.take(chosen) >= 0
        return fit

    @abstractmethod
    def size(self, busy: int) -> int:
        """How many lookups to start at `--rate max`, with that many in flight."""

    @abstractmethod
    def launch(self, chosen: Array, due_s: Array, users: Array) -> bool:
        """False if there are no sockets for it."""

    @abstractmethod
    def read(self) -> None:
        """Must be called at least every READ_EVERY_S. Being woken by epoll instead would cost time for each reply."""

    def sweep(self, sent_before_s: float) -> None:
        """A kind whose waves can last gives up those sent before then."""
        if monotonic() > self._paused_until_s:
            if not self.usable:
                self._kinds[:] = -1
            for index in itertools.islice(self._candidates, min(len(self._entries), _ADMITTED_PER_SWEEP)):
                if self._kinds[index] < 0:
                    self._admit(index)

    def _admit(self, index: int) -> None:
        step = self._entries[index].step
        # Without all_errors, a read of a whole wave would lose an ICMP error for good.
        if step is None or not step.all_errors or (edge := step.usual[2]) is None or edge.step:
            return
        pairs = [(step.first, step.usual[0]), *([(step.second, step.usual[1])] if step.second else [])]
        if step.ready[0] is not (self._step or step).ready[0] or max(len(reply) for _, reply in pairs) + 2 > SLOT_BYTES:
            return
        for position, (query, reply) in enumerate(pairs):
            self._queries[index, position], self._replies[index, position] = _in_slot(query), _in_slot(reply)
            self._query_bytes[index, position], self._reply_bytes[index, position] = len(query) + 2, len(reply) + 2
        self._step, self._kinds[index], self._counts[index] = step, edge.kind, len(pairs)

    def _pause(self, pause_s: float) -> None:
        self._step, self._paused_until_s = None, monotonic() + pause_s

    def _fill(self, queries: Array, replies: Array) -> int:
        """Puts the queries in the outgoing slots, and gives each and its reply an id. Returns the first id."""
        count = len(queries)
        first_id = self._next_id if self._next_id + count <= len(_IDS) else 0
        self._next_id = first_id + count
        self._out.slots[:count] = queries
        self._out.ids[:count] = replies.view(">u2")[:, 0] = _IDS[first_id : first_id + count]
        return first_id

    def _rows(self, chosen: Array, due_s: Array, users: Array, sent_s: float, end_s: Array | float) -> Array:
        rows = np.empty((FIELDS, len(chosen)))
        rows[0], rows[1], rows[2], rows[3], rows[4] = due_s, sent_s, end_s, users, self._kinds.take(chosen)
        return rows.T


def _in_slot(message: bytes) -> Array:
    return np.frombuffer((b"\0\0" + message).ljust(SLOT_BYTES, b"\0"), np.uint8)
