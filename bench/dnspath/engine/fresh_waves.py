"""A wave with a new socket for each lookup. It is read once, in the next turn of the loop.

A lookup whose replies are not there by then, or not the usual ones, goes on by itself on the ordinary fast path.
"""

from __future__ import annotations

from posix import close, closerange
from time import monotonic
from typing import NamedTuple

import numpy as np

from dnspath.engine.applications import Application, Applications
from dnspath.engine.datagrams import SLOT_BYTES
from dnspath.engine.loop import SocketLoop
from dnspath.engine.mix import Entry
from dnspath.engine.tally import Tally
from dnspath.engine.waves import LARGEST, Array, Waves

_PAUSE_S = 0.1  # short, since a cache's TTLs count down, and then the usual replies only need learning again
_MOST_MISSED = 0.5  # of recent waves' lookups; each costs a little more than if it had never been in a wave


class Wave(NamedTuple):
    chosen: Array  # for each lookup: its entry, when it was due, its user, its socket, and how many queries it has
    due_s: Array
    users: Array
    descriptors: list[int]
    counts: list[int]
    replies: Array  # two for each lookup, with their ids; one that is not awaited is zero but for that
    sent_s: float


class FreshWaves(Waves):
    def __init__(self, loop: SocketLoop, tally: Tally, applications: Applications, entries: list[Entry]) -> None:
        super().__init__(loop, tally, applications, entries)
        self._wave: Wave | None = None
        self._missed = 0.0

    def size(self, busy: int) -> int:
        return LARGEST - busy if busy <= LARGEST // 2 else 0

    def launch(self, chosen: Array, due_s: Array, users: Array) -> bool:
        step = self._step
        assert step is not None
        assert self._wave is None
        descriptors = self._loop.sockets.connect_many(0, step.server, step.all_errors, len(chosen), watched=False)
        if not descriptors:
            return False
        query_bytes = self._query_bytes.take(chosen, 0).ravel()
        replies = self._replies.take(chosen, 0).reshape(-1, SLOT_BYTES)
        self._fill(self._queries.take(chosen, 0).reshape(-1, SLOT_BYTES), replies)
        counts = self._counts.take(chosen).tolist()
        wave = Wave(chosen, due_s, users, descriptors, counts, replies, monotonic())
        if short := self._out.send_pairs(descriptors, counts, query_bytes):
            self._pause(_PAUSE_S)
            for position, descriptor in enumerate(descriptors):
                if self._hand_on(wave, position) and descriptor in short:
                    self._applications.shortcut.finish_sending(descriptor, *short[descriptor])
        else:
            self._wave, self.in_flight = wave, len(chosen)
        return True

    def read(self) -> None:
        wave, self._wave, self.in_flight = self._wave, None, 0
        if wave is None:
            return
        received = self._in.receive_pairs(wave.descriptors, wave.counts)
        now_s, slots = monotonic(), len(wave.replies)
        rows = self._rows(wave.chosen, wave.due_s, wave.users, wave.sent_s, now_s)
        reply_bytes = self._reply_bytes.take(wave.chosen, 0).ravel()
        spent = wave.descriptors
        same_lengths = self._in.lengths[:slots].tobytes() == reply_bytes.tobytes()
        if not same_lengths or not self._in.bytes.startswith(wave.replies.data):
            same_bytes = (self._in.slots[:slots] == wave.replies).all(axis=1) | (reply_bytes == 0)
            usual = (same_bytes & (self._in.lengths[:slots] == reply_bytes)).reshape(-1, 2).all(axis=1)
            self._hand_on_unusual(wave, np.flatnonzero(~usual).tolist(), received, now_s)
            rows, spent = rows[usual], np.array(spent)[usual].tolist()
        self._tally.add_block(rows)
        if spent and spent == list(range(spent[0], spent[0] + len(spent))):
            closerange(spent[0], spent[-1] + 1)
        else:
            for descriptor in spent:
                close(descriptor)
        self._missed += (1 - len(spent) / len(wave.descriptors) - self._missed) / 8
        if self._missed > _MOST_MISSED:
            self._missed /= 2
            self._pause(_PAUSE_S)

    def sweep(self, sent_before_s: float) -> None:
        self.read()
        super().sweep(sent_before_s)

    def _hand_on_unusual(self, wave: Wave, positions: list[int], received: list[int], now_s: float) -> None:
        for position in positions:
            replies = [self._in.message(2 * position + slot) for slot in range(received[position])]
            if self._hand_on(wave, position):
                self._applications.shortcut.finish_reading(wave.descriptors[position], replies, now_s)

    def _hand_on(self, wave: Wave, position: int) -> bool:
        step = self._entries[wave.chosen[position]].step
        assert step is not None
        ids = (wave.replies[2 * position, :2].tobytes(), wave.replies[2 * position + 1, :2].tobytes())
        flight = (step, ids, float(wave.due_s[position]), Application(int(wave.users[position]), 0), ())
        return self._applications.shortcut.take_in(wave.descriptors[position], flight, wave.sent_s)
