"""Matching queries to replies, one at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable

from dnspath.packets.copies import Trail, Verdict
from dnspath.packets.exchange import NO_KIN, Counts, Exchange, Kin, Loss, Query, Send
from dnspath.packets.frames import Column
from dnspath.packets.retries import Retries
from dnspath.packets.text import address_text, question_of
from dnspath.packets.troubles import HORIZON_US, MAX_OPEN, Troubles, answers, other_half

DEFAULT_TIMEOUT_S = 5.0
PROMPT_US = 500_000  # a reply within this leaves nothing to remember
_TICK_US = 100_000
_USUAL_TIMEOUTS_S = (5, 1, 2, 3)
_REORDERED_WITHIN_US = 1_000
_MAX_WAITING = MAX_OPEN // 4
_MAX_CLIENTS = 40_000
_MAX_STRAYS = 10_000
_FINAL_CODES = (0, 3)  # NOERROR and NXDOMAIN


class Matcher:
    """A `decode.Sink` that counts. `report` is given each unanswered or late transmission once it is final.

    A `selective` one is not shown every query, and ignores the replies to the others. `wants` makes the choice, by
    server and question, where the kernel has not.
    """

    def __init__(
        self,
        report: Callable[[Loss], None],
        *,
        timeout_s: float | None = None,
        selective: bool = False,
        wants: Callable[[bytes, bytes], bool] | None = None,
    ) -> None:
        self.counts, self._left_out = Counts(), Counts()
        self.troubles = Troubles(0, report)
        self.selective, self.wants = selective or wants is not None, wants
        self.count_from_us, self.count_until_us = -sys.maxsize, sys.maxsize
        self._waiting: dict[bytes, Query] = {}
        self._latest: dict[bytes, Query] = {}  # by client endpoint
        self._strays: dict[bytes, tuple[int, Counts]] = {}
        self._ticked_us = 0
        self.set_timeout(timeout_s)

    def set_timeout(self, timeout_s: float | None) -> None:
        """How long the clients wait for a reply; None if that is not known."""
        self.troubles.timeout_us = round((timeout_s or DEFAULT_TIMEOUT_S) * 1e6)
        self._retries = Retries([round(s * 1e6) for s in ((timeout_s,) if timeout_s else _USUAL_TIMEOUTS_S)])

    def count_from(self, time_us: int) -> None:
        """Starts the counts again. Queries first sent before then are left out, with all that follows from them."""
        self.counts, self.count_from_us = Counts(), time_us

    def is_counted(self, query: Query) -> bool:
        return query.counts is self.counts

    def awaits_replies(self, sent_since_us: int) -> bool:
        """Whether a counted query sent since then is still without one."""
        stalled = self.troubles.still_hoping(1000)
        waiting = [(query, query.sent_us) for query in self._waiting.values()]
        return any(self.is_counted(query) and sent_us >= sent_since_us for query, sent_us in stalled + waiting)

    def query(
        self, now_us: int, client: bytes, server: bytes, message: bytes, trail: Trail | None, kin: Kin | None
    ) -> bool:
        question = question_of(message)
        if self.wants and not kin and not self.wants(server, question):
            return False
        if abs(now_us - self._ticked_us) > _TICK_US or len(self._waiting) > _MAX_WAITING:
            self.tick(now_us)
        key = client + message[:2] + server
        if key in self._waiting:
            self._stall(self._waiting[key])
        for exchange in self.troubles.by_key.get(key, ()):
            if exchange.query.question == question and self.troubles.resend(exchange, now_us, trail):
                exchange.query.counts.add_queries(server, 1)
                exchange.query.counts.retransmits += 1
                return True
        query = Query(key, client, question, now_us, self._counts_at(now_us), trail, kin or NO_KIN)
        query.counts.add_queries(server, 1)
        query.counts.retransmits += query.kin.repeats
        self._relate(query, server)
        self._waiting[key] = query
        return True

    def reply(self, now_us: int, client: bytes, server: bytes, message: bytes) -> bool:
        key = client + message[:2] + server
        question = question_of(message) if message[4:6] != b"\0\0" else b""
        code, has_recursion_or_authority = message[3] & 15, message[3] & 0x80 or message[2] & 4
        empty_referral = not code and not has_recursion_or_authority and message[6:8] == b"\0\0"
        rejected = code not in _FINAL_CODES or empty_referral
        query = self._waiting.get(key)
        if query and not rejected and now_us - query.sent_us < PROMPT_US and answers(query.question, question):
            del self._waiting[key]
            query.counts.responses += 1
            return True
        exchange = self._exchange(key, question)
        if exchange and self.troubles.answer(exchange, now_us, rejected=rejected):
            exchange.query.counts.responses += 1
            return True
        if self.counts.forgotten:  # it may be the reply to one of those
            self.counts.forgotten -= 1
            self.counts.doubt(1)
        latest = self._latest.get(client)
        if latest and latest.server != server and not exchange:
            exchange = self._exchange(client + message[:2] + latest.server, question)
            if exchange and not exchange.query.fanned_out and (send := exchange.open_send):
                detail = f"the reply came from {address_text(server)}, so the client's kernel or resolver discarded it"
                send.verdict = Verdict("wrong_source", detail)
        # Another program may have the port by now, so a reply is ours only by its id, or while a query is open there.
        if exchange or (latest and (key == latest.key or latest.key in self._waiting)):
            return self.unmatched_reply(now_us)
        if self.selective:
            return False
        if len(self._strays) >= _MAX_STRAYS:
            self._strays.clear()
        self._strays[key] = now_us, self._counts_at(now_us)
        return self.unmatched_reply(now_us)

    def unmatched_reply(self, now_us: int) -> bool:
        counts = self._counts_at(now_us)
        counts.responses += 1
        counts.unmatched_responses += 1
        return True

    def refusal(self, now_us: int, client: bytes, server: bytes, quoted: bytes, is_reply: bool, reason: str) -> bool:
        latest = self._latest.get(client)
        if len(quoted) >= 2:
            keys = [client + quoted[:2] + server]
        else:  # a router need quote no more than the ports
            keys = [key for key in (latest.partner, latest.key) if key and key.endswith(server)] if latest else []
        for key in keys:
            exchange = self._exchange(key, question_of(quoted))
            if exchange and is_reply and (answered := [send for send in exchange.sends if send.reply_us is not None]):
                max(answered, key=lambda send: send.reply_us or 0).turned_away = True
            elif exchange and not is_reply and (send := exchange.open_send) and not send.verdict:
                send.verdict = Verdict("icmp", reason)
            else:
                continue
            self.troubles.tally(exchange)
            return True
        return not self.selective

    def repeated_segment(self, now_us: int) -> None:
        self._counts_at(now_us).tcp_retransmits += 1

    def infer_retries(self, times_us: Column, askers: Column, endpoints: Column) -> None:
        for exchange in self._retries.find(times_us, askers, endpoints):
            exchange.retried = True
            self.troubles.tally(exchange)

    def tick(self, now_us: int) -> None:
        """Lets time pass. Spans are taken either way, since clocks are set back and files are joined."""
        self._ticked_us = now_us
        patience_us = 0 if len(self._waiting) > _MAX_WAITING else PROMPT_US
        for query in [query for query in self._waiting.values() if abs(now_us - query.sent_us) >= patience_us]:
            self._stall(query)
        self.troubles.expire(now_us)

    def finish(self) -> None:
        for query in list(self._waiting.values()):
            self._stall(query)
        self.troubles.settle_all()

    def _counts_at(self, now_us: int) -> Counts:
        return self.counts if self.count_from_us <= now_us < self.count_until_us else self._left_out

    def _relate(self, query: Query, server: bytes) -> None:
        previous = self._latest.pop(query.client, None)
        if query.kin.partner_id >= 0:
            query.partner = query.client + query.kin.partner_id.to_bytes(2) + server
            if previous and previous.key == query.partner:
                previous.partner = query.key
        if query.kin.fanned_out:
            query.fanned_out = True
            if previous and previous.id == query.id:
                previous.fanned_out = True
        if len(self._latest) > _MAX_CLIENTS:
            self._latest = dict(list(self._latest.items())[_MAX_CLIENTS // 2 :])
        self._latest[query.client] = query

    def _stall(self, query: Query) -> Exchange:
        del self._waiting[query.key]
        exchange = self.troubles.open(query, [Send(query.sent_us, query.trail)])
        if query.partner and query.partner not in self._waiting and query.partner not in self.troubles.by_key:
            question = other_half(query.question)
            partner = Query(query.partner, query.client, question, query.sent_us, query.counts, None, NO_KIN, query.key)
            self.troubles.open(partner, [])
        stray = self._strays.pop(query.key, None)
        if stray and -_REORDERED_WITHIN_US <= stray[0] - query.sent_us < HORIZON_US:
            stray[1].unmatched_responses -= 1  # the file held the reply before the query
            self.troubles.answer(exchange, stray[0], rejected=False)
        elif query.kin is not NO_KIN:
            self._retries.expect(exchange)
        return exchange

    def _exchange(self, key: bytes, question: bytes) -> Exchange | None:
        query = self._waiting.get(key)
        if query and answers(query.question, question):
            return self._stall(query)
        return self.troubles.find(key, question)
