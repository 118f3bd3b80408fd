"""The queries that were not answered promptly and well, from then until nothing more can happen to them."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator

from dnspath.packets.copies import COPY_WITHIN_US, Trail, Verdict
from dnspath.packets.exchange import SHORTEST_TIMEOUT_US, Exchange, Gaps, Loss, Query, Send
from dnspath.units import format_ms

HORIZON_US = 30_000_000  # a UDP conntrack entry's life: no later reply could get back through NAT
MAX_OPEN = 80_000
OUT_OF_ROOM = (
    "too many queries open at once to remember, so retransmits and late replies may be missed; "
    "each reply that matched nothing made one forgotten query `uncertain`"
)
_MAX_SENDS = 32
_MAX_QUESTIONS_PER_KEY = 8
A_IN, AAAA_IN = b"\1\0\1", b"\x1c\0\1"  # how those questions end


def other_half(question: bytes) -> bytes:
    """The AAAA question for an A, and the A for an AAAA. Cut short of their types, the two look the same."""
    if not question.endswith((A_IN, AAAA_IN)):
        return question
    return question[:-3] + (A_IN if question.endswith(AAAA_IN) else AAAA_IN)


def answers(asked: bytes, echoed: bytes) -> bool:
    """Either may be cut short, a server may change the case, and an error may leave the question out."""
    if asked == echoed:
        return True
    size = min(len(asked), len(echoed))
    return asked[:size].lower() == echoed[:size].lower()


class Troubles:
    """Keeps each query's counts up to date as it goes, and reports its losses once they are final."""

    def __init__(self, timeout_us: int, report: Callable[[Loss], None]) -> None:
        self.timeout_us = timeout_us
        self.gaps = Gaps()
        self.by_key: dict[bytes, list[Exchange]] = {}  # two questions can share an id
        self.settled_early = False  # for want of room; a later reply to one of these is missed
        self.hasty_resends = 0  # so soon that they may be the same packet, captured twice
        self.slowest_reply_us = 0
        self._queue: deque[tuple[int, Exchange]] = deque()
        self._report = report

    def open(self, query: Query, sends: list[Send]) -> Exchange:
        exchange = Exchange(query, sends, query.sent_us)
        sharing = self.by_key.setdefault(query.key, [])
        sharing.append(exchange)
        self._queue.append((query.sent_us, exchange))
        if len(sharing) > _MAX_QUESTIONS_PER_KEY:
            self.settle(sharing[0])
        self.tally(exchange)
        return exchange

    def find(self, key: bytes | None, question: bytes) -> Exchange | None:
        """Of those that a message with this question may be about, prefers one that lacks a reply."""
        found = None
        for exchange in self.by_key.get(key or b"", ()):
            if answers(exchange.query.question, question) and not (found and found.open_send):
                found = exchange
        return found

    def resend(self, exchange: Exchange, now_us: int, trail: Trail | None) -> bool:
        """Records a retransmit. If the client had no reason for one, this is a new query that looks alike."""
        query = exchange.query
        if not exchange.is_unsatisfied(self.timeout_us):
            # glibc asks both questions again when it lacks one answer, the second once the first is answered.
            partner = self.find(query.partner, other_half(query.question)) if query.partner else None
            if not partner or not (
                partner.is_unsatisfied(self.timeout_us)
                or (len(partner.sends) > 1 and now_us - partner.active_us < SHORTEST_TIMEOUT_US)
            ):
                self.settle(exchange)
                return False
        if (send := exchange.open_send) and abs(now_us - send.sent_us) <= COPY_WITHIN_US:
            self.hasty_resends += 1
        if len(exchange.sends) >= _MAX_SENDS:
            self.settle(exchange)
            exchange = self.open(query, [])
        exchange.sends.append(Send(now_us, trail))
        exchange.active_us, exchange.rejected = now_us, False
        self.tally(exchange)
        return True

    def answer(self, exchange: Exchange, now_us: int, *, rejected: bool) -> bool:
        """False if every send already has its reply."""
        send = exchange.open_send
        if send:
            send.reply_us, exchange.active_us, exchange.rejected = now_us, now_us, rejected
            exchange.pair_in_order()
            waits_us = (each.reply_us - each.sent_us for each in exchange.sends if each.reply_us is not None)
            self.slowest_reply_us = max(self.slowest_reply_us, *waits_us)
            self.tally(exchange)
        return send is not None

    def tally(self, exchange: Exchange) -> list[Send]:
        """Brings the counts up to date, and returns the sends that were lost or late."""
        unanswered, late, uncertain = exchange.judge(self.timeout_us, self.gaps)
        inferred = int(exchange.retried and len(exchange.sends) == 1 and bool(unanswered or late))
        counts, before = exchange.query.counts, exchange.tallied
        counts.unanswered += len(unanswered) - before[0]
        counts.late += len(late) - before[1]
        counts.uncertain += uncertain - before[2]
        counts.inferred_retransmits += inferred - before[3]
        exchange.tallied = len(unanswered), len(late), uncertain, inferred
        return unanswered + late

    def settle(self, exchange: Exchange) -> None:
        if exchange.settled:
            return
        exchange.settled = True
        key = exchange.query.key
        if others := [other for other in self.by_key.pop(key) if other is not exchange]:
            self.by_key[key] = others
        for loss in self._losses(exchange):
            self._report(loss)

    def expire(self, now_us: int) -> None:
        queue = self._queue
        while queue and abs(now_us - queue[0][0]) >= HORIZON_US:
            _, exchange = queue.popleft()
            if abs(now_us - exchange.active_us) >= HORIZON_US:
                self.settle(exchange)
            elif not exchange.settled:
                queue.append((exchange.active_us, exchange))
        while len(queue) > MAX_OPEN:
            _, exchange = queue.popleft()
            if not exchange.settled:
                self.settle(exchange)
                self.settled_early |= exchange.open_send is not None
                exchange.query.counts.forgotten += exchange.tallied[0]

    def settle_all(self) -> None:
        while self._queue:
            self.settle(self._queue.popleft()[1])

    def still_hoping(self, most: int) -> list[tuple[Query, int]]:
        """Of the newest exchanges, those that lack a reply for no known reason, and when each was last sent."""
        return [
            (exchange.query, exchange.sends[-1].sent_us)
            for _, exchange in itertools.islice(reversed(self._queue), most)
            if not exchange.settled and (send := exchange.open_send) and not send.verdict
        ]

    def losses_so_far(self, most: int) -> Iterator[Loss]:
        """Those not yet reported, as they stand, of the newest exchanges."""
        for _, exchange in itertools.islice(reversed(self._queue), most):
            if not exchange.settled and any(exchange.tallied):
                yield from self._losses(exchange)

    def _losses(self, exchange: Exchange) -> Iterator[Loss]:
        for send in self.tally(exchange):
            verdict = send.verdict
            if send.reply_us is not None:
                waited = format_ms((send.reply_us - send.sent_us) / 1000)
                verdict = Verdict("late", f"the reply came after {waited}, when the client had given up")
            yield Loss(exchange.query, send, verdict, resent=send is not exchange.sends[-1])
