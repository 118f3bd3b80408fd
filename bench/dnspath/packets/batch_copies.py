"""Spotting the copies of a packet across a whole batch, as `copies` does for one packet at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dnspath.packets.copies import COPY_WITHIN_US, UNNAMED_COPY_WITHIN_US, Place
from dnspath.packets.frames import Column, Groups, mix
from dnspath.packets.messages import Messages

_MAX_HELD = 50_000


class Found(NamedTuple):
    is_copy: Column
    is_echo: Column  # a copy whose original was in an earlier batch
    is_counted: Column  # an echo whose original was counted in bulk


class BatchCopies:
    """Call `find`, then `remember`, for each batch."""

    def __init__(self) -> None:
        # The latest originals' fingerprints, times and places, and whether each was counted in bulk.
        self._held: tuple[Column, ...] = tuple(np.zeros(0, kind) for kind in (np.uint64, np.int64, np.int64, bool))
        self._originals: Column = np.zeros(0, np.int64)
        self._all: tuple[Column, ...] = ()

    def find(self, m: Messages, ask: Column, places: Sequence[Place | None]) -> Found:
        if not m.place.any():
            self._all = ()
            return Found(*np.zeros((3, len(m)), bool))
        new = mix(ask, m.ident << 1 | m.is_reply), m.time_us, m.place, np.zeros(len(m), bool)
        self._all = fingerprint, time_us, place, in_bulk = tuple(map(np.concatenate, zip(self._held, new, strict=True)))
        rows, groups = np.arange(len(place)), Groups(fingerprint)
        first = groups.first[groups.of]
        # A packet starts where the first with its fingerprint did; so does its retransmit, which may look the same.
        starts = (place == place[first]) | (place == 0) | (place[first] == 0)
        # Where a file does not name its interfaces, a bridge and its port can look alike.
        unnamed = np.array([known is not None and known.interface is None for known in places])[place]
        starts &= ~(unnamed & (first != rows) & (time_us - time_us[first] <= UNNAMED_COPY_WITHIN_US))
        order = np.argsort(groups.of, kind="stable")
        origin = np.empty_like(first)
        origin[order] = order[np.maximum.accumulate(np.where(starts[order], rows, 0))]
        is_copy = ~starts & (np.abs(time_us - time_us[origin]) <= COPY_WITHIN_US)
        self._originals = np.flatnonzero(~is_copy & (np.abs(time_us[-1] - time_us) <= COPY_WITHIN_US))[-_MAX_HELD:]
        is_echo = is_copy & (origin < len(rows) - len(m))
        return Found(is_copy[-len(m) :], is_echo[-len(m) :], (is_echo & in_bulk[origin])[-len(m) :])

    def remember(self, counted_in_bulk: Column) -> None:
        if self._all:
            self._all[-1][-len(counted_in_bulk) :] = counted_in_bulk
            self._held = tuple(column[self._originals] for column in self._all)
