"""What the fast path knows: which queries followed which replies, in lookups that a state machine ran."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dnspath.engine.lookup import Lookup
from dnspath.engine.loop import SocketLoop
from dnspath.engine.tally import Tally
from dnspath.engine.trace import Sent
from dnspath.resolver.message import NOERROR, NXDOMAIN, read_reply
from dnspath.results.batch import Kind

if TYPE_CHECKING:
    from dnspath.engine.mix import Entry

_MAX_EDGES = 40_000  # these two bound the memory that a long name list can take
_MAX_SPELLINGS = 40_000
_LONGEST_SPELLING = 512

Replies = dict[Hashable, "Edge"]
"""What may come next: by a reply's meaning, and by each spelling of it that has been seen, without its id."""


@dataclass(slots=True)
class Edge:
    query: int  # which of the step's queries the reply answers
    replies: Replies | None  # if the other is still to come
    step: Step | None  # if the search goes on
    kind: int  # if the lookup ends


@dataclass(slots=True)
class Step:
    """One socket, and the queries that leave it together."""

    entry: Entry
    server: str
    all_errors: bool
    ready: list[list[int]]  # for each pod, descriptors of connected sockets that no lookup is using
    first: bytes  # without its id
    second: bytes | None
    replies: Replies = field(default_factory=dict)
    # The latest replies to the two, in that order, and where they led. Comparing with them is the quickest check.
    usual: tuple[bytes, bytes, Edge | None] = (b"", b"", None)


class Courses:
    def __init__(self, loop: SocketLoop, tally: Tally) -> None:
        self._loop, self._tally = loop, tally
        self._edges = 0
        self._spellings: list[tuple[Replies, bytes]] = []

    def follow(self, step: Step, ids: tuple[bytes, bytes], first: bytes, second: bytes | None) -> Edge | None:
        """Where these replies, in the order of their arrival, lead. None if that is not known."""
        edge = self._find(step.replies, ids, first)
        if edge is not None and edge.replies is not None and second is not None:
            edge = self._find(edge.replies, ids, second)
        if edge is not None and edge.replies is None and first[:2] == ids[0]:
            step.usual = (first[2:], (second or b"")[2:], edge)
        return edge

    def _find(self, replies: Replies, ids: tuple[bytes, bytes], data: bytes) -> Edge | None:
        spelling = data[2:]
        edge = replies.get(spelling)
        # A cache counts its TTLs down, so one reply has many spellings.
        if edge is None and (edge := replies.get(_meaning(data))) and len(data) <= _LONGEST_SPELLING:
            if len(self._spellings) >= _MAX_SPELLINGS:
                for known, old_spelling in self._spellings:
                    known.pop(old_spelling, None)
                self._spellings.clear()
            replies[spelling] = edge
            self._spellings.append((replies, spelling))
        return edge if edge is not None and data[:2] == ids[edge.query] else None

    def learn(self, entry: Entry, lookup: Lookup, kind: Kind) -> None:
        """Adds a finished lookup's course, if it was plain: one socket at a time, one reply for each query."""
        groups = [list(group) for _, group in itertools.groupby(lookup.sent, key=lambda sent: sent.socket)]
        if self._edges >= _MAX_EDGES or not _was_plain(lookup, groups):
            return
        steps = [self._step(entry, lookup, group) for group in groups]
        step = entry.step = entry.step or steps[0]
        for group, following in zip(groups, [*steps[1:], None], strict=True):
            replies = step.replies
            *earlier, last = sorted(enumerate(group), key=lambda pair: pair[1].reply_s or 0)
            for query, sent in earlier:
                edge = replies.setdefault(_meaning(sent.reply), Edge(query, {}, None, -1))
                assert edge.replies is not None
                replies = edge.replies
            if (meaning := _meaning(last[1].reply)) not in replies:
                self._edges += len(group)
                replies[meaning] = Edge(last[0], None, following, -1 if following else self._tally.lasting_kind(kind))
            step = replies[meaning].step or step

    def _step(self, entry: Entry, lookup: Lookup, group: Sequence[Sent]) -> Step:
        channel = lookup.channels[group[0].socket - 1]
        ready = [self._loop.ready_sockets(pod, channel) for pod in range(len(self._loop.sockets.pods) or 1)]
        second = group[1].message[2:] if len(group) > 1 else None
        return Step(entry, channel.server, channel.all_errors, ready, group[0].message[2:], second)


def _meaning(data: bytes | int | None) -> Hashable:
    """All that a resolver acts on in a reply that ends a query. None for any other."""
    if not isinstance(data, bytes) or not (reply := read_reply(data)):
        return None
    if reply.truncated or reply.rcode not in (NOERROR, NXDOMAIN):
        return None
    return data[2:12], reply.size, reply.qname, reply.qtype, frozenset(reply.addresses)


def _was_plain(lookup: Lookup, groups: list[list[Sent]]) -> bool:
    if lookup.troubled or not groups or len(groups) != len(lookup.channels):
        return False
    if any(channel.tcp or not channel.connected for channel in lookup.channels):
        return False
    if lookup.ids != [int.from_bytes(sent.message[:2]) for sent in lookup.sent]:
        return False
    previous_end_s = 0.0
    for group in groups:
        if len(group) > 2 or not all(_meaning(sent.reply) for sent in group):
            return False
        replies_s = [sent.reply_s or 0 for sent in group]
        if group[0].time_s < previous_end_s or group[-1].time_s > min(replies_s):
            return False
        previous_end_s = max(replies_s)
    return True
