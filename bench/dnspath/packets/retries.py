"""Retries that change the port, as Go's do, can only be inferred: the same question, one timeout later."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from dnspath.packets.exchange import Exchange
from dnspath.packets.frames import Column
from dnspath.packets.troubles import MAX_OPEN

_EARLY_US, _LATE_US = 20_000, 100_000  # how far from its timeout a retry may come


class Retries:
    def __init__(self, timeouts_us: Sequence[int]) -> None:
        self._waiting: dict[int, deque[Exchange]] = {timeout_us: deque(maxlen=MAX_OPEN) for timeout_us in timeouts_us}

    def expect(self, exchange: Exchange) -> None:
        for waiting in self._waiting.values():
            waiting.append(exchange)

    def find(self, times_us: Column, askers: Column, endpoints: Column) -> Iterator[Exchange]:
        """The stalled exchanges that these queries seem to retry. An asker is a host and a question."""
        until_us = int(times_us.max())
        due = {timeout_us: self._take_due(timeout_us, until_us) for timeout_us in self._waiting}
        stalled_askers = {exchange.query.kin.asker for exchanges in due.values() for exchange in exchanges}
        if not stalled_askers:
            return
        rows = np.flatnonzero(np.isin(askers, np.fromiter(stalled_askers, np.uint64)))
        asked: dict[int, list[tuple[int, int]]] = {}
        for asker, time_us, endpoint in zip(
            *(column[rows].tolist() for column in (askers, times_us, endpoints)), strict=True
        ):
            asked.setdefault(asker, []).append((time_us, endpoint))
        for timeout_us, exchanges in due.items():
            for exchange in exchanges:
                candidates = asked.get(exchange.query.kin.asker)
                if candidates and _claim(exchange, candidates, exchange.query.sent_us + timeout_us):
                    yield exchange
            unfinished = [
                exchange for exchange in exchanges if exchange.query.sent_us + timeout_us + _LATE_US > until_us
            ]
            self._waiting[timeout_us].extendleft(reversed(unfinished))

    def _take_due(self, timeout_us: int, until_us: int) -> list[Exchange]:
        waiting, due = self._waiting[timeout_us], []
        while waiting and waiting[0].query.sent_us + timeout_us - _EARLY_US <= until_us:
            due.append(waiting.popleft())
        return due


def _claim(exchange: Exchange, candidates: list[tuple[int, int]], expected_us: int) -> bool:
    if exchange.retried or len(exchange.sends) != 1 or exchange.query.fanned_out:
        return False
    until_us = min(expected_us + _LATE_US, exchange.sends[0].reply_us or expected_us + _LATE_US)
    at = bisect.bisect_left(candidates, (expected_us - _EARLY_US, 0))
    if at < len(candidates) and candidates[at][0] <= until_us and candidates[at][1] != exchange.query.kin.endpoint:
        del candidates[at]
        return True
    return False
