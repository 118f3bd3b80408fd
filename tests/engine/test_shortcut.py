"""The fast path must be invisible: the same packets and the same records as the state machine alone."""

import collections
import os
import random
import socket
import subprocess
import time

import numpy as np
import pytest

from dnspath.engine.applications import Applications
from dnspath.engine.loop import MAX_EVENTS
from dnspath.engine.sockets import Sockets
from tests.engine.pacing import pace
from tests.support.runs import RECORDS, RESOLV_CONF, healthy
from tests.support.server import Server, reply
from tests.support.tools import need


def with_other_id(query):
    return bytes([query.message.id >> 8 ^ 1]) + healthy(query)[1:]


MISHAPS = {
    "silence": lambda query: None,
    "slow": lambda query: time.sleep(0.6) or healthy(query),
    "servfail": lambda query: reply(query, rcode="SERVFAIL"),
    "refused": lambda query: reply(query, rcode="REFUSED"),
    "truncated": lambda query: reply(query, truncated=True),
    "nodata": reply,
    "other address": lambda query: reply(query, "203.0.113.9", "2001:db8::9"),
    "stray first": lambda query: [with_other_id(query), healthy(query)],
    "garbage first": lambda query: [b"\xff" * 40, healthy(query)],
    "oversized": lambda query: healthy(query) + bytes(30_000),
}


def one_at_a_time(pacer, count, before_each=lambda left: None):
    """Replaces the schedule, so that the server sees each lookup's queries together however busy the machine is."""
    left = [np.zeros(1, int)] * count

    def start_due(now_s):
        if left and not pacer.applications.in_flight:
            before_each(len(left))
            pacer.starter.queue(left.pop())
            pacer.starter.start([now_s], strained=False)
        return now_s + 0.002 if left else float("inf")

    pacer._start_due = start_due


def course(mishap, position, *, fast, monkeypatch, **load):
    """Forty healthy lookups, of which the last meets the mishap at its `position`th query."""
    machine_runs = []
    run_machine = Applications._run_machine
    monkeypatch.setattr(Applications, "_run_machine", lambda *given: machine_runs.append(run_machine(*given)))

    def prepare(pacer):
        if not fast:
            pacer.applications.shortcut.courses.learn = lambda *_: None
        one_at_a_time(pacer, 40)

    def behave(query):
        return MISHAPS[mishap](query) if len(server.queries) == 39 * 8 + position + 1 else healthy(query)

    with Server(behave) as server:
        names = [{"name": "api.example.com", "expect": RECORDS["api.example.com"]}]
        done = pace(names, duration=0.01, prepare=prepare, **load)
    monkeypatch.undo()
    assert len(done.lookups) == 40
    assert len(machine_runs) < 10 if fast else len(machine_runs) == 40
    # The server has a thread for each transport, so only the order within each is the client's.
    last, wire = done.lookups[-1], sorted(server.queries[39 * 8 :], key=lambda query: query.transport)
    ports = list(dict.fromkeys(query.client for query in wire))
    return {
        "wire": [(query.transport, query.name, query.type) for query in wire],
        "sockets": None if load else [ports.index(query.client) for query in wire],
        "record": (last.outcome, last.failed, last.stalled, last.queries, last.retransmits, last.sockets),
        "seconds": round(last.latency_us / 1e6),
        "trace": last.stalled and [(q["qname"], q["qtype"], q["reply"], q["retransmit"]) for q in last.trace],
        "all queries": sum(lookup.queries for lookup in done.lookups) == len(server.queries),
    }


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_mishap_takes_the_same_course_on_both_paths(mishap, monkeypatch):
    position = random.Random(mishap).randrange(8)
    fast = course(mishap, position, fast=True, monkeypatch=monkeypatch)
    assert fast == course(mishap, position, fast=False, monkeypatch=monkeypatch)
    assert fast["all queries"]


@pytest.mark.slow
@pytest.mark.parametrize("position", range(8))
@pytest.mark.parametrize("mishap", ["silence", "servfail", "truncated", "stray first"])
def test_at_every_query_with_reused_sockets_too(mishap, position, monkeypatch):
    load = {"reuse_sockets": True} if position % 2 else {}
    fast = course(mishap, position, fast=True, monkeypatch=monkeypatch, **load)
    assert fast == course(mishap, position, fast=False, monkeypatch=monkeypatch, **load)


def test_a_server_that_goes_away_fails_lookups_at_once():
    server = Server(healthy).__enter__()

    def stop_server_after_fifty(left):
        if left == 50:
            server.__exit__()

    lookups = pace(["web"], prepare=lambda pacer: one_at_a_time(pacer, 100, stop_server_after_fifty)).lookups
    outcomes = collections.Counter((lookup.outcome, lookup.stalled) for lookup in lookups)
    assert outcomes == {("answer", False): 50, ("unreachable", False): 50}


def test_an_answer_that_changes_is_judged_anew():
    def behave(query):
        return reply(query, "10.96.0.80" if len(server.queries) <= 100 else "10.96.0.99")

    with Server(behave) as server:
        lookups = pace([{"name": "web", "expect": "10.96.0.80"}], rate=200, arrivals="even").lookups
    assert collections.Counter(lookup.outcome for lookup in lookups) == {"answer": 50, "wrong_address": 50}


@pytest.mark.parametrize(("reuse_sockets", "ports"), [(False, range(380, 401)), (True, range(1, 3))])
def test_each_search_step_has_a_new_socket_unless_they_are_reused(reuse_sockets, ports):
    with Server(healthy) as server:
        pace(["api.example.com"], prepare=lambda pacer: one_at_a_time(pacer, 100), reuse_sockets=reuse_sockets)
    assert len(server.queries) == 800
    assert len({query.client for query in server.queries}) in ports


def test_ipv6_nameserver():
    with Server(healthy, "::1") as server:
        lookups = pace(["web"], RESOLV_CONF.replace("127.0.0.11", "::1"), rate=100).lookups
    assert [lookup.outcome for lookup in lookups] == ["answer"] * 50
    assert len(server.queries) == 100


def test_the_slowest_lookups_keep_their_queries_and_every_lookup_is_recorded_once():
    def behave(query):
        time.sleep(0.05 * (len(server.queries) == 150 * 8))
        return healthy(query)

    with Server(behave) as server:
        lookups = pace(["api.example.com"], prepare=lambda pacer: one_at_a_time(pacer, 200), duration=0.01).lookups
    assert len(lookups) == 200
    assert lookups[149].latency_us >= 50_000
    slowest = sorted(lookups, key=lambda lookup: lookup.latency_us)[-20:]
    assert {len(lookup.trace) for lookup in slowest} == {8}
    assert sum(bool(lookup.trace) for lookup in lookups) < 200


def test_a_backlog_of_replies_is_read_before_more_lookups_start():
    """Or after a server's short pause, the generator's own queue would pass for a far longer one."""
    backlog, waiting_at_next_start = 2 * MAX_EVENTS + 10, []

    def prepare(pacer):
        one_at_a_time(pacer, 1)
        learn = pacer._start_due

        def start_due(now_s):
            if len(server.queries) < 2 or pacer._loop.lookups:
                learn(now_s)
            elif len(server.queries) == 2:
                for started in range(1, backlog + 1):
                    pacer.starter.queue(np.zeros(1, int))
                    pacer.starter.start([now_s], strained=False)
                    while len(server.queries) < 2 + 2 * started:
                        time.sleep(0)
                time.sleep(0.05)
            else:
                waiting_at_next_start.append(pacer.starter.in_flight)
                pacer.stop(5)
                return float("inf")
            return now_s

        pacer._start_due = start_due

    with Server(healthy) as server:
        lookups = pace(["api.example.com."], RESOLV_CONF + "options timeout:30\n", prepare=prepare, duration=60).lookups
    assert len(lookups) == backlog + 1
    assert waiting_at_next_start[0] < MAX_EVENTS


@pytest.mark.parametrize("reuse_sockets", [False, True])
def test_no_descriptor_outlives_the_load(reuse_sockets):
    with Server(healthy):
        before = os.listdir("/proc/self/fd")
        done = pace(["api.example.com"], rate=400, arrivals="bursts", burst=10, reuse_sockets=reuse_sockets)
        assert len(done.lookups) > 100
        assert len(os.listdir("/proc/self/fd")) <= len(before)


@pytest.mark.parametrize("healthy_lookups", [0, 5], ids=["machine", "fast path"])
def test_an_icmp_error_for_one_of_a_pair_fails_the_lookup_at_once_as_in_glibc(healthy_lookups):
    """The second send takes the error from the socket, and only its error queue still has it."""
    rules = """add table ip pair; add chain ip pair in { type filter hook input priority 0; }
        add rule ip pair in udp dport 53 @th,296,16 1 reject; add rule ip pair in udp dport 53 drop"""

    def reject_a_and_drop_aaaa(left):
        if left == 1:
            subprocess.run([need("nft"), rules], check=True)

    def prepare(pacer):
        one_at_a_time(pacer, healthy_lookups + 1, reject_a_and_drop_aaaa)

    try:
        with Server(healthy):
            last = pace(["api.example.com."], prepare=prepare, duration=0.01).lookups[-1]
        began_s = time.monotonic()
        with pytest.raises(socket.gaierror):
            socket.getaddrinfo("api.example.com.", None)
        assert time.monotonic() - began_s < 5  # so the real library waited out no timeout either
    finally:
        subprocess.run([need("nft"), "delete table ip pair"], check=True)
    assert (last.outcome, last.stalled) == ("unreachable", False)


def test_a_search_step_gives_up_its_port_before_the_next_takes_one(monkeypatch):
    open_before, connect_many = [], Sockets.connect_many

    def counting(*arguments):
        open_before.append(len(os.listdir("/proc/self/fd")))
        return connect_many(*arguments)

    monkeypatch.setattr(Sockets, "connect_many", counting)
    with Server(healthy):
        pace(["api.example.com"], prepare=lambda pacer: one_at_a_time(pacer, 10), duration=0.01)
    assert (len(open_before) > 10, len(set(open_before))) == (True, 1)
