"""A query, and the longer record that is kept of one that met trouble."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

from dnspath.packets.copies import Trail, Verdict

OTHER_SERVERS = b""  # stands in `by_server` for all those past its limit
_MAX_SERVERS = 1000
SHORTEST_TIMEOUT_US = 900_000  # no stub resolver can be set to wait under a second


@dataclass(slots=True)
class Counts:
    """docs/packets.md defines each."""

    queries: int = 0
    responses: int = 0
    unanswered: int = 0
    retransmits: int = 0
    inferred_retransmits: int = 0
    tcp_retransmits: int = 0
    late: int = 0
    uncertain: int = 0
    unmatched_responses: int = 0
    by_server: dict[bytes, int] = field(default_factory=dict)
    forgotten: int = 0  # those of `unanswered` whose replies there was no room to wait for

    def doubt(self, count: int) -> None:
        self.unanswered -= count
        self.uncertain += count

    def add_queries(self, server: bytes, count: int) -> None:
        self.queries += count
        if server not in self.by_server and len(self.by_server) >= _MAX_SERVERS:
            server = OTHER_SERVERS
        self.by_server[server] = self.by_server.get(server, 0) + count

    def totals(self) -> dict[str, int]:
        return {
            name: getattr(self, name) for name in self.__dataclass_fields__ if name not in ("by_server", "forgotten")
        }


class Kin(NamedTuple):
    """What the sieve knows of a query from those that the matcher never saw. See `history.Kinship`."""

    asker: int  # a hash of the host and the question
    endpoint: int
    partner_id: int
    fanned_out: bool
    repeats: int


NO_KIN = Kin(0, 0, -1, False, 0)


@dataclass(slots=True)
class Query:
    key: bytes  # the client's endpoint, the id and the server
    client: bytes
    question: bytes
    sent_us: int
    counts: Counts
    trail: Trail | None
    kin: Kin
    partner: bytes | None = None  # the key of the A or AAAA that was sent with it
    fanned_out: bool = False  # it went to several servers at once, so one of them may stay silent

    @property
    def id(self) -> int:
        return int.from_bytes(self.key[len(self.client) : len(self.client) + 2])

    @property
    def server(self) -> bytes:
        return self.key[len(self.client) + 2 :]


@dataclass(slots=True)
class Send:
    sent_us: int
    trail: Trail | None = None
    reply_us: int | None = None
    verdict: Verdict | None = None  # ICMP, or a reply from the wrong address
    turned_away: bool = False  # its reply met a closed port


class Loss(NamedTuple):
    query: Query
    send: Send
    verdict: Verdict | None
    resent: bool


class Gaps:
    """The times at which a capture was dropping packets."""

    _MAX_SPANS = 1000

    def __init__(self) -> None:
        self.spans: list[tuple[int, int]] = []

    def add(self, start_us: int, end_us: int) -> None:
        """Each ends after the others. Past a limit the last one grows, which only makes more of the time doubtful."""
        while self.spans and (start_us <= self.spans[-1][1] or len(self.spans) >= self._MAX_SPANS):
            start_us = min(start_us, self.spans.pop()[0])
        self.spans.append((start_us, end_us))

    def touch(self, start_us: int, end_us: int) -> bool:
        after = bisect.bisect_left(self.spans, start_us, key=lambda span: span[1])
        return after < len(self.spans) and self.spans[after][0] <= end_us


@dataclass(slots=True)
class Exchange:
    """The transmissions of one question from one port, with one id, to one server."""

    query: Query
    sends: list[Send]  # empty for one that was answered at once and is kept only since its partner was not
    active_us: int
    rejected: bool = False  # its latest reply was one after which resolvers ask again
    retried: bool = False  # the question seems to have been asked again from another socket
    settled: bool = False
    tallied: tuple[int, int, int, int] = (0, 0, 0, 0)

    @property
    def open_send(self) -> Send | None:
        """The one that a reply would answer: a client resends when it has given the earlier ones up."""
        for send in reversed(self.sends):
            if send.reply_us is None:
                return send
        return None

    def is_unsatisfied(self, timeout_us: int) -> bool:
        """Whether the client still has a reason to send this again."""
        if self.rejected or not self.sends:
            return self.rejected
        last = self.sends[-1]
        return last.reply_us is None or last.reply_us - last.sent_us >= timeout_us

    def pair_in_order(self) -> None:
        """Once every send has a reply, none was lost, and the first reply was to the first send."""
        times = [send.reply_us for send in self.sends if send.reply_us is not None]
        if len(times) == len(self.sends) > 1:
            for send, reply_us in zip(self.sends, sorted(times), strict=True):
                send.reply_us = reply_us

    def judge(self, timeout_us: int, gaps: Gaps) -> tuple[list[Send], list[Send], int]:
        """The unanswered sends, the late ones, and how many more the capture's own drops leave in doubt."""
        unanswered, late, uncertain = [], [], 0
        for number, send in enumerate(self.sends, 1):
            if send.reply_us is None:
                if gaps.spans and not send.verdict and gaps.touch(send.sent_us, send.sent_us + timeout_us):
                    uncertain += 1
                else:
                    unanswered.append(send)
            elif (waited_us := send.reply_us - send.sent_us) >= SHORTEST_TIMEOUT_US:
                resent = number < len(self.sends) and self.sends[number].sent_us < send.reply_us
                given_up = resent or send.turned_away or waited_us >= timeout_us
                if given_up and not gaps.touch(send.sent_us, send.reply_us):
                    late.append(send)
        return unanswered, late, uncertain
