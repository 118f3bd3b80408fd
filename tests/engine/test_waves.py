"""Reused sockets at a rate at which lookups leave in waves. Whatever befalls one, every query is accounted for."""

import collections
import socket

import pytest

from dnspath.engine.datagrams import Datagrams
from dnspath.engine.waves import Waves
from tests.engine.pacing import pace
from tests.support.runs import RESOLV_CONF, healthy
from tests.support.server import Server, reply

NAMES = ["api.example.com.", {"name": "web.shop.svc.cluster.local.", "types": "A"}, "web", "api.example.com"]


@pytest.fixture
def waves(monkeypatch):
    """The sizes of those launched. No sweep cuts one short, however busy the machine is."""
    sizes, launch, sweep = [], Waves.launch, Waves.sweep
    monkeypatch.setattr(
        Waves, "launch", lambda self, chosen, *rest: sizes.append(len(chosen)) or launch(self, chosen, *rest)
    )
    monkeypatch.setattr(Waves, "sweep", lambda self, before_s: sweep(self, before_s - 0.5))
    return sizes


def bursts(behave, names=NAMES):
    with Server(behave) as server:
        load = {"rate": 192, "duration": 1.5, "arrivals": "bursts", "burst": 48, "reuse_sockets": True}
        done = pace(names, RESOLV_CONF + "options timeout:2\n", users=3, prepare=whole_bursts, **load)
    assert sum(lookup.queries for lookup in done.lookups) == len(server.queries)
    assert len(done.lookups) + done.tally.not_started.total() == 288
    return done


def whole_bursts(pacer):
    start_due = pacer._start_due
    pacer._start_due = lambda now_s: max(
        start_due(now_s - 0.003 if now_s < due(pacer) + 0.003 else now_s), now_s + 0.001
    )


def due(pacer):
    return pacer._due_s[pacer.starter.position] if pacer._due_s else 0


def test_healthy_waves_are_recorded_like_any_lookups(waves):
    lookups = bursts(healthy).lookups
    assert len(waves) >= 2
    costs = {(lookup.name, lookup.outcome, lookup.queries) for lookup in lookups}
    names = ("api.example.com.", "web.shop.svc.cluster.local.", "web", "api.example.com")
    assert costs == {(name, "answer", queries) for name, queries in zip(names, (2, 1, 2, 8), strict=True)}
    assert all(0 < lookup.latency_us < 2_000_000 for lookup in lookups)
    assert {lookup.user for lookup in lookups} == {0, 1, 2}


def test_replies_out_of_order_do_not_dissolve_a_wave(waves):
    held = []

    def swap_pairs(query):
        if not waves:
            return healthy(query)
        if query.type == "A":
            return held.append(healthy(query))
        return [healthy(query), held.pop()]

    lookups = bursts(swap_pairs, NAMES[:1]).lookups
    assert len(waves) >= 2
    assert {(lookup.outcome, lookup.queries) for lookup in lookups} == {("answer", 2)}


@pytest.mark.parametrize(
    ("mishap", "odd_one"),
    [
        (lambda query: None, ("answer", True, 4)),
        (lambda query: reply(query, truncated=True), ("answer", False, 4)),
        (lambda query: reply(query, "2001:db8::9"), ("wrong_address", False, 2)),
        (lambda query: [healthy(query)] * 2, None),
        (lambda query: [b"\xff" * 3000, healthy(query)], None),
    ],
    ids=["silence", "truncated", "other address", "duplicate", "garbage"],
)
def test_a_mishap_in_a_wave_befalls_only_its_own_lookup(waves, mishap, odd_one):
    in_waves = []

    def behave(query):
        if waves and query.type == "AAAA" and query.transport == "udp":
            in_waves.append(query)
            if len(in_waves) == 7:
                return mishap(query)
        return healthy(query)

    done = bursts(behave, [{"name": "api.example.com.", "expect": ["192.0.2.7", "2001:db8::7"]}])
    fates = collections.Counter((lookup.outcome, lookup.stalled, lookup.queries) for lookup in done.lookups)
    del fates["answer", False, 2]
    assert len(in_waves) >= 7
    assert fates == ({odd_one: 1} if odd_one else {})
    assert done.loop.ignored_replies == (odd_one is None)


def test_datagrams_of_any_size_arrive_whole():
    sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    messages = [b"", b"a", bytes(range(160)), bytes(range(161)), bytes(range(250)) * 250]
    with sender, receiver:
        for message in messages:
            sender.send(message)
        inbox = Datagrams(receiving=True)
        assert [inbox.message(index) for index in range(inbox.receive(receiver.fileno()))] == messages
        assert inbox.receive(receiver.fileno()) == 0
