"""With reused sockets, a wave leaves one socket in one system call.

Anything unusual dissolves it: its open lookups go to their state machines, and for a while the load does without waves.
"""

from __future__ import annotations

import _socket
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np

from dnspath.engine.applications import Application, Applications
from dnspath.engine.datagrams import SLOT_BYTES
from dnspath.engine.loop import SocketLoop
from dnspath.engine.mix import Entry
from dnspath.engine.replay import PastStep
from dnspath.engine.sharing import SharedSocket
from dnspath.engine.sockets import adopt, clear_error_queue
from dnspath.engine.tally import Tally
from dnspath.engine.waves import Array, Waves

_SIZE = 64  # two such are in flight at `--rate max`
_PAUSE_S = 5.0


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


class SharedWaves(Waves):
    def __init__(self, loop: SocketLoop, tally: Tally, applications: Applications, entries: list[Entry]) -> None:
        super().__init__(loop, tally, applications, entries)
        self._waves: dict[int, Wave] = {}
        self._ready: list[_socket.socket] = []

    def size(self, busy: int) -> int:
        return _SIZE if busy <= _SIZE else 0

    def sweep(self, sent_before_s: float) -> None:
        for descriptor, wave in list(self._waves.items()):
            if wave.sent_s < sent_before_s:
                self._dissolve(descriptor, [])
        super().sweep(sent_before_s)

    def launch(self, chosen: Array, due_s: Array, users: Array) -> bool:
        step = self._step
        assert step is not None
        if not self._ready:
            self._ready += map(
                adopt, self._loop.sockets.connect_many(0, step.server, step.all_errors, 1, watched=False)
            )
            if not self._ready:
                return False
        asked = self._query_bytes.take(chosen, 0)
        query_bytes, reply_bytes = asked.ravel(), self._reply_bytes.take(chosen, 0).ravel()
        queries = self._queries.take(chosen, 0).reshape(-1, SLOT_BYTES)
        replies = self._replies.take(chosen, 0).reshape(-1, SLOT_BYTES)
        if np.count_nonzero(query_bytes) < len(query_bytes):
            real = query_bytes.nonzero()[0]
            queries, query_bytes, replies, reply_bytes = (
                queries[real],
                query_bytes[real],
                replies[real],
                reply_bytes[real],
            )
        count, first_id = len(queries), self._fill(queries, replies)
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
            self._tally.add_block(self._rows_of(wave))
            if self.usable:
                self._ready.append(wave.sock)

    def _came_as_expected(self, wave: Wave, queries: Any, count: int) -> bool:
        same_lengths = self._in.lengths[:count].tobytes() == wave.reply_bytes[queries].tobytes()
        return same_lengths and bool(self._in.slots[:count].tobytes() == wave.replies[queries].tobytes())

    def _forget(self, descriptor: int) -> Wave:
        self.in_flight -= len(self._waves[descriptor].chosen)
        return self._waves.pop(descriptor)

    def _rows_of(self, wave: Wave) -> Array:
        replies_s = wave.reply_s
        if len(replies_s) < wave.asked.size:
            replies_s = np.zeros(wave.asked.size)
            replies_s[wave.asked.ravel().nonzero()] = wave.reply_s
        return self._rows(wave.chosen, wave.due_s, wave.users, wave.sent_s, np.maximum(replies_s[::2], replies_s[1::2]))

    def _dissolve(self, descriptor: int, arrivals: list[bytes | int]) -> None:
        wave = self._forget(descriptor)
        self._pause(_PAUSE_S)
        self._ready.clear()
        lookup_of_query = wave.asked.nonzero()[0]
        unfinished = np.zeros(len(wave.chosen), bool)
        unfinished[lookup_of_query[wave.reply_s == 0]] = True
        self._tally.add_block(self._rows_of(wave)[~unfinished])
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
