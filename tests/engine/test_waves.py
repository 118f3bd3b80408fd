"""Rates at which lookups leave in waves. Whatever befalls one, every query is accounted for."""

import collections
import os
import socket
import subprocess
import time

import pytest

from dnspath.engine.datagrams import Datagrams
from dnspath.engine.fresh_waves import FreshWaves
from dnspath.engine.shared_waves import SharedWaves
from tests.engine.pacing import pace
from tests.support.runs import RESOLV_CONF, healthy
from tests.support.server import Server, reply
from tests.support.tools import need

NAMES = ["api.example.com.", {"name": "web.shop.svc.cluster.local.", "types": "A"}, "web", "api.example.com"]


class Launched(list):
    """The sizes of the waves so far."""

    reuse_sockets = False


@pytest.fixture(params=[SharedWaves, FreshWaves])
def waves(request, monkeypatch):
    """No sweep cuts one short, however busy the machine is."""
    kind, sizes = request.param, Launched()
    launch, sweep, read, sizes.reuse_sockets = kind.launch, kind.sweep, kind.read, kind is SharedWaves
    monkeypatch.setattr(
        kind, "launch", lambda self, chosen, *rest: sizes.append(len(chosen)) or launch(self, chosen, *rest)
    )
    monkeypatch.setattr(kind, "sweep", lambda self, before_s: sweep(self, before_s - 0.5))
    if kind is FreshWaves:  # every other wave is read late enough to find its replies, and the rest too early
        monkeypatch.setattr(
            kind, "read", lambda self: time.sleep(0.1 * (self.in_flight and len(sizes) % 2)) or read(self)
        )
    return sizes


def bursts(waves, behave, names=NAMES):
    with Server(behave) as server:
        load = {"rate": 192, "duration": 1.5, "arrivals": "bursts", "burst": 48, "reuse_sockets": waves.reuse_sockets}
        descriptors = len(os.listdir("/proc/self/fd"))
        done = pace(names, RESOLV_CONF + "options timeout:2\n", users=3, prepare=whole_bursts, **load)
        assert waves.reuse_sockets or len(os.listdir("/proc/self/fd")) <= descriptors + 1  # the server's TCP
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
    lookups = bursts(waves, healthy).lookups
    assert len(waves) >= 2
    costs = {(lookup.name, lookup.outcome, lookup.queries) for lookup in lookups}
    names = ("api.example.com.", "web.shop.svc.cluster.local.", "web", "api.example.com")
    assert costs == {(name, "answer", queries) for name, queries in zip(names, (2, 1, 2, 8), strict=True)}
    assert all(0 < lookup.latency_us < 2_000_000 for lookup in lookups)
    assert {lookup.user for lookup in lookups} == {0, 1, 2}


def test_replies_out_of_order_are_still_one_lookups(waves):
    held = []

    def swap_pairs(query):
        if not waves:
            return healthy(query)
        if query.type == "A":
            return held.append(healthy(query))
        return [healthy(query), held.pop()]

    lookups = bursts(waves, swap_pairs, NAMES[:1]).lookups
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

    done = bursts(waves, behave, [{"name": "api.example.com.", "expect": ["192.0.2.7", "2001:db8::7"]}])
    fates = collections.Counter((lookup.outcome, lookup.stalled, lookup.queries) for lookup in done.lookups)
    del fates["answer", False, 2]
    assert len(in_waves) >= 7
    assert fates == ({odd_one: 1} if odd_one else {})
    if waves.reuse_sockets:  # a new socket is closed before a duplicate is read
        assert done.loop.ignored_replies == (odd_one is None)


@pytest.mark.parametrize("rule", ["input udp dport 53 reject", "output udp dport 53 drop"])
def test_a_firewall_fails_a_waves_lookups_as_it_does_any_others(waves, rule):
    """The first gives ICMP errors, and the second errors from the send itself."""
    hook, nft = rule.split()[0], need("nft")
    wall = f"""add table ip wall; add chain ip wall {hook} {{ type filter hook {hook} priority 0; }}
        add rule ip wall {rule}"""

    def prepare(pacer):
        whole_bursts(pacer)
        launch = pacer.starter.waves.launch

        def launch_at_the_wall(*arguments):
            if not waves:
                subprocess.run([nft, wall], check=True)
            return launch(*arguments)

        pacer.starter.waves.launch = launch_at_the_wall

    load = {"rate": 192, "duration": 1, "arrivals": "bursts", "burst": 48, "reuse_sockets": waves.reuse_sockets}
    try:
        with Server(healthy) as server:
            lookups = pace(NAMES[:2], prepare=prepare, **load).lookups
    finally:
        subprocess.run([nft, "delete table ip wall"], check=True)
    answered = [lookup for lookup in lookups if lookup.outcome == "answer"]
    assert sum(lookup.queries for lookup in answered) == len(server.queries)
    assert {(lookup.outcome, lookup.stalled) for lookup in lookups} == {("answer", False), ("unreachable", False)}
    assert len(lookups) == 192


@pytest.mark.parametrize("reuse_sockets", [False, True])
def test_at_full_speed_the_record_matches_what_the_server_saw(reuse_sockets):
    with Server(healthy) as server:
        lookups = pace(NAMES[:3], rate="max", reuse_sockets=reuse_sockets).lookups
    assert {lookup.outcome for lookup in lookups} == {"answer"}
    assert sum(lookup.queries - lookup.retransmits for lookup in lookups) <= len(server.queries)
    assert len(server.queries) <= sum(lookup.queries for lookup in lookups)


def test_datagrams_of_any_size_arrive_whole():
    sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    messages = [b"", b"a", bytes(range(160)), bytes(range(161)), bytes(range(250)) * 250]
    with sender, receiver:
        for message in messages:
            sender.send(message)
        inbox = Datagrams(receiving=True)
        assert [inbox.message(index) for index in range(inbox.receive(receiver.fileno()))] == messages
        assert inbox.receive(receiver.fileno()) == 0
