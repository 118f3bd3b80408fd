"""With reused sockets, lookups that are due together leave one socket in one system call, as a wave.

Only names that end at their first step with the very same replies each time qualify. Anything else dissolves the
wave: its open lookups go to their state machines, and for a while the load does without waves.
"""

from __future__ import annotations

import _socket
import itertools
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnspath.engine.applications import Application, Applications
from dnspath.engine.courses import Step
from dnspath.engine.datagrams import MOST, SLOT_BYTES, Datagrams
from dnspath.engine.loop import SocketLoop
from dnspath.engine.mix import Entry
from dnspath.engine.replay import PastStep
from dnspath.engine.sharing import SharedSocket
from dnspath.engine.sockets import adopt, clear_error_queue
from dnspath.engine.tally import FIELDS, Tally

SMALLEST, LARGEST = 16, MOST // 2  # in lookups
READ_EVERY_S = 0.00005
_MAX_ENTRIES = 4096
_ADMITTED_PER_SWEEP = 64
_PAUSE_S = 5.0
_IDS = np.arange(65536).astype(">u2")
Array = NDArray[Any]


@dataclass(slots=True)
class Wave:
    sock: _socket.socket
    chosen: Array  # for each lookup: its entry, when it was due, and its user
    due_s: Array
    users: Array
    asked: Array  # for each lookup: whether it has a first and a second query
    first_id: int
    replies: Array  # for each query: the reply that it should get, its length, and when that came (0 until then)
    reply_bytes: Array
    reply_s: Array
    sent_s: float = 0.0
    sent: int = 0
    answered: int = 0
    in_order: bool = True


class Waves:
    def __init__(self, loop: SocketLoop, tally: Tally, applications: Applications, entries: list[Entry]) -> None:
        self.in_flight = 0
        self._loop, self._tally, self._applications, self._entries = loop, tally, applications, entries
        self._out, self._in = Datagrams(receiving=False), Datagrams(receiving=True)
        self._waves: dict[int, Wave] = {}
        self._ready: list[_socket.socket] = []
        self._step: Step | None = None  # any that qualifies; they all use the same sockets
        self._paused_until_s = 0.0
        self._next_id = 0
        size = min(len(entries), _MAX_ENTRIES)
        self._candidates = itertools.cycle(range(size))
        self._kinds = np.full(len(entries), -1)
        # For each entry and each of its two queries. One that is not asked has length 0.
        self._queries, self._replies = np.zeros((2, size, 2, SLOT_BYTES), np.uint8)
        self._query_bytes, self._reply_bytes = np.zeros((2, size, 2), np.uint32)
        self._all_pairs = True

    @property
    def usable(self) -> bool:
        return self._step is not None

    def sweep(self, sent_before_s: float) -> None:
        for descriptor, wave in list(self._waves.items()):
            if wave.sent_s < sent_before_s:
                self._dissolve(descriptor, [])
        if monotonic() > self._paused_until_s:
            if not self.usable:
                self._kinds[:] = -1
            for index in itertools.islice(self._candidates, min(len(self._entries), _ADMITTED_PER_SWEEP)):
                if self._kinds[index] < 0:
                    self._admit(index)

    def _admit(self, index: int) -> None:
        step = self._entries[index].step
        if step is None or (edge := step.usual[2]) is None or edge.step:
            return
        pairs = [(step.first, step.usual[0]), *([(step.second, step.usual[1])] if step.second else [])]
        if step.ready[0] is not (self._step or step).ready[0] or max(len(reply) for _, reply in pairs) + 2 > SLOT_BYTES:
            return
        for position, (query, reply) in enumerate(pairs):
            self._queries[index, position], self._replies[index, position] = _in_slot(query), _in_slot(reply)
            self._query_bytes[index, position], self._reply_bytes[index, position] = len(query) + 2, len(reply) + 2
        self._step, self._kinds[index] = step, edge.kind
        self._all_pairs &= len(pairs) == 2

    def qualifies(self, chosen: Array) -> Array:
        return self._kinds.take(chosen) >= 0

    def launch(self, chosen: Array, due_s: Array, users: Array) -> bool:
        """False if there is no socket for it."""
        step = self._step
        assert step is not None
        if not self._ready:
            self._ready += map(adopt, self._loop.sockets.connect_many(0, step.server, step.all_errors, 1))
            if not self._ready:
                return False
            self._loop.sockets.epoll.unregister(self._ready[0].fileno())
        asked = self._query_bytes.take(chosen, 0)
        query_bytes, reply_bytes = asked.ravel(), self._reply_bytes.take(chosen, 0).ravel()
        queries = self._queries.take(chosen, 0).reshape(-1, SLOT_BYTES)
        replies = self._replies.take(chosen, 0).reshape(-1, SLOT_BYTES)
        if not self._all_pairs:
            real = query_bytes.nonzero()[0]
            queries, query_bytes, replies, reply_bytes = (
                queries[real],
                query_bytes[real],
                replies[real],
                reply_bytes[real],
            )
        count, first_id = len(queries), self._next_id
        self._next_id = (first_id + MOST) & 0xFFFF
        self._out.slots[:count] = queries
        self._out.ids[:count] = replies.view(">u2")[:, 0] = _IDS[first_id : first_id + count]
        wave = Wave(self._ready.pop(), chosen, due_s, users, asked, first_id, replies, reply_bytes, np.zeros(count))
        descriptor = wave.sock.fileno()
        self._waves[descriptor] = wave
        self.in_flight += len(chosen)
        wave.sent_s = monotonic()
        wave.sent = self._out.send(descriptor, query_bytes)
        if wave.sent < count:
            self._dissolve(descriptor, [])
        return True

    def read(self) -> None:
        """Must be called at least every READ_EVERY_S. Being woken by epoll instead would cost time for each reply."""
        for descriptor, wave in list(self._waves.items()):
            self._read(descriptor, wave)

    def _read(self, descriptor: int, wave: Wave) -> None:
        try:
            count = self._in.receive(descriptor)
        except OSError as error:
            clear_error_queue(wave.sock)
            self._dissolve(descriptor, [error.errno or 0])
            return
        if not count:
            return
        now_s = monotonic()
        queries: Any = slice(wave.answered, wave.answered + count)
        if not (wave.in_order and self._came_as_expected(wave, queries, count)):
            wave.in_order = False
            queries = (self._in.ids[:count].astype(np.intp) - wave.first_id) % len(wave.replies)
            repeated = wave.reply_s[queries].any() or len(set(queries.tolist())) < count
            if repeated or not self._came_as_expected(wave, queries, count):
                self._dissolve(descriptor, [self._in.message(index) for index in range(count)])
                return
        wave.reply_s[queries] = now_s
        wave.answered += count
        if wave.answered == wave.sent:
            self._forget(descriptor)
            self._tally.add_block(self._rows(wave))
            if self.usable:
                self._ready.append(wave.sock)

    def _came_as_expected(self, wave: Wave, queries: Any, count: int) -> bool:
        same_lengths = self._in.lengths[:count].tobytes() == wave.reply_bytes[queries].tobytes()
        return same_lengths and bool(self._in.slots[:count].tobytes() == wave.replies[queries].tobytes())

    def _forget(self, descriptor: int) -> Wave:
        self.in_flight -= len(self._waves[descriptor].chosen)
        return self._waves.pop(descriptor)

    def _rows(self, wave: Wave) -> Array:
        replies_s = wave.reply_s
        if len(replies_s) < wave.asked.size:
            replies_s = np.zeros(wave.asked.size)
            replies_s[wave.asked.ravel().nonzero()] = wave.reply_s
        rows = np.empty((FIELDS, len(wave.chosen)))
        rows[0], rows[1], rows[3], rows[4] = wave.due_s, wave.sent_s, wave.users, self._kinds.take(wave.chosen)
        np.maximum(replies_s[::2], replies_s[1::2], out=rows[2])
        return rows.T

    def _dissolve(self, descriptor: int, arrivals: list[bytes | int]) -> None:
        wave = self._forget(descriptor)
        self._step, self._paused_until_s = None, monotonic() + _PAUSE_S
        self._ready.clear()
        lookup_of_query = wave.asked.nonzero()[0]
        unfinished = np.zeros(len(wave.chosen), bool)
        unfinished[lookup_of_query[wave.reply_s == 0]] = True
        self._tally.add_block(self._rows(wave)[~unfinished])
        shared = SharedSocket(self._loop, wave.sock)
        for position in np.flatnonzero(unfinished).tolist():
            queries = np.flatnonzero(lookup_of_query == position).tolist()
            ids = [(wave.first_id + query).to_bytes(2) for query in queries]
            events: list[tuple[float, bytes | int]] = [
                (float(wave.reply_s[query]), wave.replies[query, : wave.reply_bytes[query]].tobytes())
                for query in queries
                if wave.reply_s[query]
            ]
            sent = sum(query < wave.sent for query in queries)
            entry, application = self._entries[wave.chosen[position]], Application(int(wave.users[position]), 0)
            steps = [PastStep(wave.sent_s, ids, sent, events)] if sent else []
            share = shared.share(ids) if sent else None
            lookup = self._applications.take_over(entry, float(wave.due_s[position]), application, steps, share)
            if share:
                share.lookup = lookup
        shared.deliver(arrivals)


def _in_slot(message: bytes) -> Array:
    return np.frombuffer((b"\0\0" + message).ljust(SLOT_BYTES, b"\0"), np.uint8)
