"""Retries that change the port, as Go's do, can only be inferred: the same question, one timeout later."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from dnspath.packets.exchange import Exchange
from dnspath.packets.text import split_endpoint

TICK_US = 100_000
_EARLY_US, _LATE_US = 20_000, 100_000  # how far from its timeout a retry may come

_Stalled = dict[bytes, dict[bytes, deque[Exchange]]]  # by question, then by host, oldest first


class Retries:
    def __init__(self, timeouts_us: Sequence[int]) -> None:
        self._timeouts_us = timeouts_us
        self._by_tick: dict[int, list[Exchange]] = {}
        self._due: dict[int, _Stalled] = {}  # by timeout
        self.due_questions: set[bytes] = set()  # only these can be retries during this tick

    def expect(self, exchange: Exchange) -> None:
        self._by_tick.setdefault(exchange.query.sent_us // TICK_US, []).append(exchange)

    def clear(self) -> None:
        self._by_tick.clear()

    def tick(self, now_us: int) -> None:
        now = now_us // TICK_US
        oldest = now - max(self._timeouts_us) // TICK_US - 2
        self._by_tick = {tick: stalled for tick, stalled in self._by_tick.items() if oldest <= tick <= now}
        self._due = {}
        for timeout_us in self._timeouts_us:
            then = now - timeout_us // TICK_US
            for tick in (then - 1, then, then + 1):
                for exchange in self._by_tick.get(tick, ()):
                    if _awaits_retry(exchange):
                        hosts = self._due.setdefault(timeout_us, {}).setdefault(exchange.query.question, {})
                        hosts.setdefault(split_endpoint(exchange.query.client)[0], deque()).append(exchange)
        self.due_questions = set().union(*self._due.values())

    def claim(self, now_us: int, client: bytes, question: bytes) -> Exchange | None:
        """The stalled exchange that this new query seems to retry."""
        host = split_endpoint(client)[0]
        for timeout_us, stalled in self._due.items():
            candidates = stalled.get(question, {}).get(host)
            while candidates:
                query = candidates[0].query
                overdue_us = now_us - query.sent_us - timeout_us
                if overdue_us < -_EARLY_US or query.client == client:
                    break
                exchange = candidates.popleft()
                if overdue_us <= _LATE_US and _awaits_retry(exchange):
                    return exchange
        return None


def _awaits_retry(exchange: Exchange) -> bool:
    return (
        len(exchange.sends) == 1 and exchange.sends[0].reply_us is None and not (exchange.retried or exchange.settled)
    )
