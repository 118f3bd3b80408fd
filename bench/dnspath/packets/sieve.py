"""Counting the promptly answered queries in bulk, and passing all else to the matcher, one packet at a time.

Nearly every query has its one reply in the same batch. Those need no state, and are most of the work.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from dnspath.packets.batch_copies import BatchCopies
from dnspath.packets.decode import DNS_PORT, Decoder
from dnspath.packets.exchange import Kin
from dnspath.packets.frames import Column, Frames, Groups, mix
from dnspath.packets.history import A, History
from dnspath.packets.matching import PROMPT_US, Matcher
from dnspath.packets.messages import Messages, read_messages
from dnspath.packets.text import question_of
from dnspath.packets.troubles import HORIZON_US, MAX_OPEN

_SAMPLED_SERVERS = 64


class _Recent:
    """A set that keeps a member for at least the horizon, if it has the room."""

    def __init__(self) -> None:
        self._new: set[int] = set()
        self._old: set[int] = set()
        self._since_us = 0

    def add(self, keys: Column, now_us: int) -> None:
        if abs(now_us - self._since_us) > HORIZON_US or len(self._new) > MAX_OPEN:
            self._new, self._old, self._since_us = set(), self._new, now_us
        self._new.update(keys.tolist())

    def holds(self, sorted_keys: Column) -> Column:
        keys = sorted_keys.tolist()
        members = np.fromiter(self._new.intersection(keys) | self._old.intersection(keys), np.uint64)
        held = np.zeros(len(keys), bool)
        held[np.searchsorted(sorted_keys, members)] = True
        return held


class Sieve:
    def __init__(self, matcher: Matcher, ports: Collection[int] = (DNS_PORT,)) -> None:
        self.decoder = Decoder(matcher, ports, only_known_tcp=matcher.selective)
        self._matcher, self._ports = matcher, frozenset(ports)
        self._history = History()
        self._passed_on = _Recent()  # the matcher must see all of an exchange once it has seen any
        self._copies = BatchCopies()

    def feed(self, frames: Frames) -> Column:
        """Returns which of the frames have to do with the DNS that is being counted."""
        matters = np.zeros(len(frames), bool)
        messages, unusual = read_messages(frames, self._ports)
        if self._matcher.wants:
            messages = messages.select(_wanted(frames.data, messages, self._matcher.wants))
        matters[messages.frame] = True
        kin, hard, sent = self._sift(frames, messages) if len(messages) else ({}, messages.frame, messages)
        self._pass_on(frames, messages.select(hard), kin, unusual, matters)
        if len(frames):
            self._matcher.tick(int(frames.time_us[-1]))
        if len(sent):
            self._matcher.infer_retries(sent.time_us, _askers(sent), sent.endpoint)
        return matters

    def _sift(self, frames: Frames, messages: Messages) -> tuple[dict[int, Kin], Column, Messages]:
        """Returns the kin of the queries to pass on, by frame; the rows to pass on; and all the queries."""
        m = messages
        ask, flow = _asks(m.name, m.id, m.qtype), mix(m.endpoint, m.server)
        is_copy, is_echo, is_counted = self._copies.find(m, ask, frames.places)
        apart = np.where(m.place > 0, np.uint64(0), flow)  # NAT changes the flow between copies
        groups = Groups(ask ^ apart)
        is_query = ~m.is_reply & ~is_copy
        exchange = ask ^ flow
        if is_counted.any():  # one that a new query awaits only looks like a copy
            is_counted[is_counted] = ~np.isin(exchange[is_counted], exchange[is_query])
        known = self._passed_on.holds(groups.keys)
        healthy = _healthy(m, groups, exchange, is_copy) & (groups.count(is_echo) == 0)
        easy = healthy & ~known & (groups.count(is_query) == 1)
        if is_copy.any():  # `Copies` learns from a few healthy exchanges how each server's queries travel
            rows = np.flatnonzero(easy[groups.of])
            easy[groups.of[rows[np.unique(m.server[rows], return_index=True)[1][:_SAMPLED_SERVERS]]]] = False

        rows = np.flatnonzero(is_query)
        queries, group_of, kin = m.select(rows), groups.of[rows], {}
        may_recur = [groups.keys[~healthy & (groups.count(~is_counted) > 0)]]
        if len(rows):
            kinship = self._history.add(queries, ~healthy[group_of])
            easy[group_of[kinship.follows_open | (kinship.repeats > 0)]] = False
            hard = ~easy[group_of]
            columns = (_askers(queries), queries.endpoint, kinship.partner_id, kinship.fanned_out, kinship.repeats)
            kin = dict(zip(queries.frame[hard].tolist(), map(Kin, *(c[hard].tolist() for c in columns)), strict=True))
            self._count(frames.data, queries, ~hard)
            # glibc sends the answered half of a pair again too.
            led = ~healthy[group_of] & (kinship.partner_id >= 0)
            partner_type = np.where(queries.qtype[led] == 0, 0, A)
            may_recur.append(_asks(queries.name[led], kinship.partner_id[led], partner_type) ^ apart[rows[led]])
            may_recur.append(groups.keys[group_of[kinship.follows_open]])
        self._passed_on.add(np.concatenate(may_recur), int(m.time_us[-1]))
        self._copies.remember(easy[groups.of])
        return kin, ~easy[groups.of] & ~is_counted, queries

    def _count(self, data: bytes, queries: Messages, answered: Column) -> None:
        matcher = self._matcher
        counted = (queries.time_us >= matcher.count_from_us) & (queries.time_us < matcher.count_until_us)
        rows = np.flatnonzero(answered & counted)
        _, examples, counts = np.unique(queries.server[rows], return_index=True, return_counts=True)
        for row, count in zip(rows[examples].tolist(), counts.tolist(), strict=True):
            matcher.counts.add_queries(queries.server_bytes(data, row), count)
            matcher.counts.responses += count

    def _pass_on(self, frames: Frames, m: Messages, kin: dict[int, Kin], unusual: Column, matters: Column) -> None:
        data, places, decoder = frames.data, frames.places, self.decoder
        columns = m.client_at, m.port_at, m.server_at, m.address_bytes, m.start, m.end, m.ident, m.endpoint, m.id
        ordinary = dict(zip(m.frame.tolist(), zip(*(column.tolist() for column in columns), strict=True), strict=True))
        rows = np.sort(np.concatenate([m.frame, unusual]))
        results = []
        columns_of_frames = rows, frames.time_us[rows], frames.place[rows], frames.start[rows], frames.end[rows]
        for row, time_us, place, first, last in zip(*(column.tolist() for column in columns_of_frames), strict=True):
            if row not in ordinary:
                results.append(decoder.feed(time_us, data[first:last], places[place]))
                continue
            client_at, port_at, server_at, size, start, end, decoder.ident, endpoint, query_id = ordinary[row]
            client = data[client_at : client_at + size] + data[port_at : port_at + 2]
            server = data[server_at : server_at + size]
            result = decoder.datagram(time_us, client, server, data[start:end], places[place], kin.get(row))
            if not (result or decoder.was_copy) and self._history.was_asked(endpoint, query_id):
                result = self._matcher.unmatched_reply(time_us)  # a second reply to a query counted in bulk
            results.append(result)
        matters[rows] = results


def _healthy(m: Messages, groups: Groups, exchange: Column, is_copy: Column) -> Column:
    """For each group, whether every query in it had one prompt and final reply."""
    is_query = ~m.is_reply & ~is_copy
    unanswered = is_query.copy()
    unanswered[is_query] = ~np.isin(exchange[is_query], exchange[m.is_reply])
    slow = m.time_us - m.time_us[groups.first[groups.of]] >= PROMPT_US
    healthy: Column = is_query[groups.first] & (groups.count(is_query) == groups.count(m.is_reply & ~is_copy))
    healthy &= groups.count(unanswered | slow | (m.is_reply & ~m.is_final)) == 0
    return healthy


def _asks(name: Column, query_id: Column, qtype: Column | int) -> Column:
    return mix(name, query_id << 16 | qtype)


def _askers(queries: Messages) -> Column:
    return mix(queries.host, queries.name, queries.qtype)


def _wanted(data: bytes, messages: Messages, wants: Callable[[bytes, bytes], bool]) -> Column:
    """Every reply, and the queries that `wants` accepts."""
    rows = np.flatnonzero(~messages.is_reply)
    kinds = Groups(mix(messages.server[rows], messages.name[rows]))
    verdicts = [
        wants(messages.server_bytes(data, row), question_of(data[messages.start[row] : messages.end[row]]))
        for row in rows[kinds.first].tolist()
    ]
    wanted: Column = messages.is_reply.copy()
    accepted = np.array(verdicts, bool)[kinds.of]
    packet = mix(messages.name[rows], messages.id[rows], messages.ident[rows])  # its copies may be for another server
    wanted[rows] = accepted | (messages.place[rows] > 0) & np.isin(packet, packet[accepted])
    return wanted
