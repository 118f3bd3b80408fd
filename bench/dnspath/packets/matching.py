"""Matching queries to replies. A query that is answered promptly costs a few dictionary operations and no more."""

from __future__ import annotations

import sys
from collections.abc import Callable

from dnspath.packets.copies import Trail, Verdict
from dnspath.packets.exchange import Counts, Exchange, Loss, Query, Send
from dnspath.packets.retries import TICK_US, Retries
from dnspath.packets.text import DNS_HEADER_BYTES, address_text, question_of
from dnspath.packets.troubles import AAAA_IN, HORIZON_US, MAX_OPEN, Troubles, answers, other_half

DEFAULT_TIMEOUT_S = 5.0
OTHER_SERVERS = b""  # stands in `by_server` for all those past its limit
_USUAL_TIMEOUTS_S = (5, 1, 2, 3)
_PROMPT_US = 500_000
_REORDERED_WITHIN_US = 1_000
_MAX_SERVERS = 1000
_MAX_CLIENTS = 100_000
_MAX_STRAYS = 10_000
# One in 65,536 queries that meet their port's previous question also meets its id. Below this many, none does.
_FEW_PORT_REUSES = 100
_FINAL_CODES = (0, 3)  # NOERROR and NXDOMAIN
_FINAL_WITH_RECURSION = frozenset(flags for flags in range(0x80, 0x100) if flags & 15 in _FINAL_CODES)


class Matcher:
    """A `decode.Sink` that counts. `report` is given each unanswered or late transmission once it is final.

    With `wants`, only the queries that it accepts (by server and question) and their replies count.
    """

    def __init__(
        self,
        report: Callable[[Loss], None],
        *,
        timeout_s: float | None = None,
        wants: Callable[[bytes, bytes], bool] | None = None,
    ) -> None:
        self.counts = Counts()
        self.left_out = Counts()
        self.troubles = Troubles(0, report)
        self._wants = wants
        self._count_from_us, self.count_until_us = -sys.maxsize, sys.maxsize
        self._waiting: dict[bytes, Query] = {}
        self._latest: dict[bytes, Query] = {}  # by client endpoint
        self._strays: dict[bytes, tuple[int, Counts]] = {}
        self._port_reuses = 0
        self._tick_from_us = self._tick_until_us = self._pruned_us = 0
        self.set_timeout(timeout_s)

    def set_timeout(self, timeout_s: float | None) -> None:
        """How long the clients wait for a reply; None if that is not known."""
        self.troubles.timeout_us = round((timeout_s or DEFAULT_TIMEOUT_S) * 1e6)
        self._retries = Retries([round(s * 1e6) for s in ((timeout_s,) if timeout_s else _USUAL_TIMEOUTS_S)])

    def count_from(self, time_us: int) -> None:
        """Starts the counts again. Queries first sent before then are left out, with all that follows from them."""
        self.counts, self._count_from_us = Counts(), time_us

    def is_counted(self, query: Query) -> bool:
        return query.counts is self.counts

    @property
    def awaits_replies(self) -> bool:
        return any(query.counts is self.counts for query in self._waiting.values())

    def query(self, now_us: int, client: bytes, server: bytes, message: bytes, trail: Trail | None) -> bool:
        question = question_of(message)
        if self._wants and not self._wants(server, question):
            return False
        counts = self.counts if self._count_from_us <= now_us < self.count_until_us else self.left_out
        if not self._tick_from_us <= now_us < self._tick_until_us or len(self._waiting) > MAX_OPEN // 4:
            self.tick(now_us)
        key = client + message[:2] + server
        if (key in self._waiting or key in self.troubles.by_key) and (
            first := self._resent(key, question, now_us, trail)
        ):
            counts = first.counts
            counts.retransmits += 1
        else:
            query = Query(key, client, question, now_us, counts, trail)
            previous = self._latest.get(client)
            self._waiting[key] = self._latest[client] = query
            if previous is not None:
                self._relate(query, previous)
            elif len(self._latest) > _MAX_CLIENTS:
                self._latest = dict(list(self._latest.items())[_MAX_CLIENTS // 2 :])
            if question in self._retries.due_questions and (stalled := self._retries.claim(now_us, client, question)):
                stalled.retried = True
                self.troubles.tally(stalled)
        counts.queries += 1
        try:
            counts.by_server[server] += 1
        except KeyError:
            server = server if len(counts.by_server) < _MAX_SERVERS else OTHER_SERVERS
            counts.by_server[server] = counts.by_server.get(server, 0) + 1
        return True

    def reply(self, now_us: int, client: bytes, server: bytes, message: bytes) -> bool:
        key = client + message[:2] + server
        query = self._waiting.get(key)
        if (
            query is not None
            and message[3] in _FINAL_WITH_RECURSION
            and message.startswith(query.question, DNS_HEADER_BYTES)
            and now_us - query.sent_us < _PROMPT_US
        ):
            del self._waiting[key]
            query.counts.responses += 1
            return True
        return self._unusual_reply(now_us, key, client, server, message)

    def refusal(self, now_us: int, client: bytes, server: bytes, quoted: bytes, is_reply: bool, reason: str) -> bool:
        if len(quoted) >= 2:
            keys = [client + quoted[:2] + server]
        else:  # a router need quote no more than the ports
            latest = self._latest.get(client)
            keys = [key for key in (latest.partner, latest.key) if key and key.endswith(server)] if latest else []
        for key in keys:
            exchange = self._exchange(key, question_of(quoted))
            if exchange and is_reply:
                answered = [send for send in exchange.sends if send.reply_us is not None]
                if answered:
                    max(answered, key=lambda send: send.reply_us or 0).turned_away = True
                    self.troubles.tally(exchange)
                    return True
            elif exchange and (send := exchange.open_send) and not send.verdict:
                send.verdict = Verdict("icmp", reason)
                self.troubles.tally(exchange)
                return True
        return not self._wants or client in self._latest

    def repeated_segment(self, now_us: int) -> None:
        self._counts_at(now_us).tcp_retransmits += 1

    def tick(self, now_us: int) -> None:
        """Lets time pass. Packets do that too, but a live capture may see none."""
        self._tick_until_us = (now_us // TICK_US + 1) * TICK_US
        self._tick_from_us = now_us - 20 * TICK_US  # files are not quite in order, and clocks are set back
        crowded = len(self._waiting) > MAX_OPEN // 4
        for query in [
            query for query in self._waiting.values() if crowded or abs(now_us - query.sent_us) >= _PROMPT_US
        ]:
            self._stall(query)
        if self.troubles.expire(now_us) and crowded:
            self._retries.clear()
        self._retries.tick(now_us)
        if abs(now_us - self._pruned_us) >= HORIZON_US:
            self._pruned_us = now_us
            self._port_reuses //= 2
            self._latest = {key: query for key, query in self._latest.items() if now_us - query.sent_us < HORIZON_US}

    def finish(self) -> None:
        for query in list(self._waiting.values()):
            self._stall(query)
        self.troubles.settle_all()

    def _counts_at(self, now_us: int) -> Counts:
        return self.counts if self._count_from_us <= now_us < self.count_until_us else self.left_out

    def _stall(self, query: Query) -> Exchange:
        del self._waiting[query.key]
        exchange = self.troubles.open(query, [Send(query.sent_us, query.trail)])
        if query.partner and query.partner not in self._waiting and query.partner not in self.troubles.by_key:
            question = other_half(query.question)
            self.troubles.open(
                Query(query.partner, query.client, question, query.sent_us, query.counts, None, query.key), []
            )
        stray = self._strays.pop(query.key, None)
        if stray and -_REORDERED_WITHIN_US <= stray[0] - query.sent_us < HORIZON_US:
            stray[1].unmatched_responses -= 1  # the file held the reply before the query
            self.troubles.answer(exchange, stray[0], rejected=False)
        elif not query.fanned_out:
            self._retries.expect(exchange)
        return exchange

    def _exchange(self, key: bytes, question: bytes) -> Exchange | None:
        query = self._waiting.get(key)
        if query and answers(query.question, question):
            return self._stall(query)
        return self.troubles.find(key, question)

    def _resent(self, key: bytes, question: bytes, now_us: int, trail: Trail | None) -> Query | None:
        """If this retransmits a query that is in trouble, records that and returns the first."""
        if key in self._waiting:
            self._stall(self._waiting[key])
        for exchange in self.troubles.by_key.get(key, ()):
            if exchange.query.question == question:
                return exchange.query if self.troubles.resend(exchange, now_us, trail) else None
        return None

    def _relate(self, query: Query, previous: Query) -> None:
        """Reads a new query beside the previous one from its port."""
        if previous.question == query.question:
            if previous.key == query.key:
                self._repeat_of_answered(query, previous)
            elif previous.id == query.id:
                previous.fanned_out = query.fanned_out = True
            else:
                self._port_reuses += 1
        elif previous.question == other_half(query.question):
            is_aaaa = query.question.endswith(AAAA_IN)
            if previous.partner == query.key:
                self._repeat_of_answered(query, previous, whole_pair=is_aaaa)
                query.partner = previous.key
            elif not is_aaaa:
                self._port_reuses += 1
            elif query.sent_us - previous.sent_us < self.troubles.timeout_us:
                previous.partner, query.partner = query.key, previous.key

    def _repeat_of_answered(self, query: Query, previous: Query, *, whole_pair: bool = False) -> None:
        """The reply passed here and was lost further on, unless a new socket drew the same port and id."""
        if query.sent_us - previous.sent_us < HORIZON_US:
            if self._port_reuses < _FEW_PORT_REUSES:
                query.counts.retransmits += 1
            elif whole_pair:
                query.counts.retransmits += 2

    def _unusual_reply(self, now_us: int, key: bytes, client: bytes, server: bytes, message: bytes) -> bool:
        question = question_of(message) if message[4:6] != b"\0\0" else b""
        code, authoritative = message[3] & 15, message[2] & 4
        empty_referral = not code and not authoritative and not message[3] & 0x80 and message[6:8] == b"\0\0"
        rejected = code not in _FINAL_CODES or empty_referral
        query = self._waiting.get(key)
        if query and not rejected and now_us - query.sent_us < _PROMPT_US and answers(query.question, question):
            del self._waiting[key]
            query.counts.responses += 1
            return True
        exchange = self._exchange(key, question)
        if exchange and self.troubles.answer(exchange, now_us, rejected=rejected):
            exchange.query.counts.responses += 1
            return True
        latest = self._latest.get(client)
        if latest and latest.server != server and not exchange:
            exchange = self._exchange(client + message[:2] + latest.server, question)
            if exchange and not exchange.query.fanned_out and (send := exchange.open_send):
                detail = f"the reply came from {address_text(server)}, so the client's kernel or resolver discarded it"
                send.verdict = Verdict("wrong_source", detail)
                self.troubles.tally(exchange)
        # Another program may have the port by now, so a reply is ours only while a query on it is open, or by its id.
        ours = exchange or (latest and (key in (latest.key, latest.partner) or latest.key in self._waiting))
        if self._wants and not ours:
            return False
        counts = latest.counts if latest and ours else self._counts_at(now_us)
        counts.responses += 1
        counts.unmatched_responses += 1
        if not ours:
            if len(self._strays) >= _MAX_STRAYS:
                self._strays.clear()
            self._strays[key] = now_us, counts
        return True
