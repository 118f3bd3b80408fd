import signal
import socket
import time

import dns.flags
import dns.message
import dns.opcode
import dns.query
import dns.rcode
import pytest

from dnspath.errors import HarnessError
from dnspath.scenario.servers import CacheSettings
from dnspath.servers.plan import ServerPlan
from tests.servers.running import CACHE, CLUSTER_DNS, UPSTREAM, ask, cache_plan, data, running, server_for, zone
from tests.support import server as scripted
from tests.support.tools import wait_until

AUTHORITY = "127.0.0.24"
RECORDS = (
    "api.example.com A 192.0.2.1",
    "www.example.com CNAME edge.example.net.",
    "edge.example.net CNAME api.example.com.",
    "dangling.example.com CNAME nowhere.example.com.",
    "round.example.com CNAME round.example.com.",
    "*.corp.example A 192.0.2.9",
    "known.corp.example TXT here",
    "id-{unique}.example.org A 192.0.2.7",
    *(f"big.example.com A 192.0.2.{number}" for number in range(1, 101)),
)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    plan = ServerPlan("upstream", (AUTHORITY, "::1"), zone=zone("", *RECORDS, ttl_s=2))
    with running(plan, tmp_path_factory.mktemp("authority")) as server:
        yield server


@pytest.mark.parametrize("tcp", [False, True])
@pytest.mark.parametrize(
    ("name", "record_type", "rcode", "expected"),
    [
        ("api.example.com", "A", "NOERROR", ["192.0.2.1"]),
        ("API.Example.COM", "A", "NOERROR", ["192.0.2.1"]),
        ("api.example.com", "AAAA", "NOERROR", []),
        ("example.com", "A", "NOERROR", []),
        ("other.example.com", "A", "NXDOMAIN", []),
        ("below.api.example.com", "A", "NXDOMAIN", []),
        ("www.example.com", "A", "NOERROR", ["edge.example.net.", "api.example.com.", "192.0.2.1"]),
        ("www.example.com", "AAAA", "NOERROR", ["edge.example.net.", "api.example.com."]),
        ("www.example.com", "CNAME", "NOERROR", ["edge.example.net."]),
        ("dangling.example.com", "A", "NXDOMAIN", ["nowhere.example.com."]),
        ("round.example.com", "A", "SERVFAIL", []),
        ("api.example.com.corp.example", "A", "NOERROR", ["192.0.2.9"]),
        ("known.corp.example", "A", "NOERROR", []),
        ("id-0123456789ab.example.org", "A", "NOERROR", ["192.0.2.7"]),
        ("id-0123456789ab.example.org.local", "A", "NXDOMAIN", []),
    ],
)
def test_answers_from_its_zone(authority, name, record_type, rcode, expected, tcp):
    response = ask(name, record_type, AUTHORITY, tcp)
    assert (dns.rcode.to_text(response.rcode()), data(response)) == (rcode, expected)
    assert response.question[0].name.to_text() == f"{name}." and response.flags & dns.flags.RA
    if rcode != "SERVFAIL":
        found = response.resolve_chaining().answer is not None
        assert [rrset.rdtype.name for rrset in response.authority] == ([] if found else ["SOA"])


def test_listens_on_ipv6(authority):
    assert data(ask("api.example.com", at="::1")) == ["192.0.2.1"]


def test_what_is_no_ordinary_query_is_refused_or_ignored(authority):
    assert ask("api.example.com", at=AUTHORITY, use_edns=1).rcode() == dns.rcode.BADVERS
    assert ask("version.bind", "TXT", AUTHORITY, rdclass="CH").rcode() == dns.rcode.REFUSED
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(10)
        query = dns.message.make_query("api.example.com", "A")
        for junk in (b"", b"short", dns.message.make_response(query).to_wire(), query.to_wire()[:-3]):
            client.sendto(junk, (AUTHORITY, 53))
        assert dns.message.from_wire(client.recv(512)).rcode() == dns.rcode.FORMERR


def test_a_large_answer_is_truncated_and_comes_whole_over_tcp_also_through_the_cache(authority, tmp_path):
    with running(cache_plan([AUTHORITY]), tmp_path):
        for at in (AUTHORITY, CACHE):
            assert ask("big.example.com", at=at).flags & dns.flags.TC
            assert len(data(ask("big.example.com", at=at, tcp=True))) == 100


def test_the_cache_keeps_answers_and_denials_for_their_ttl_and_no_longer(authority, tmp_path):
    with running(cache_plan([AUTHORITY]), tmp_path) as cache:
        began_s, ttls = time.monotonic(), set()
        while (counts := cache.sample())["misses"] < 4:
            ttls.add(ask("api.example.com").answer[0].ttl)
            assert ask("other.example.com").rcode() == dns.rcode.NXDOMAIN
            assert time.monotonic() - began_s < 30
            time.sleep(0.02)
    assert time.monotonic() - began_s > 1
    assert ttls == {1, 2} and counts["hits"] > 0 and counts["hits"] + counts["misses"] == counts["queries"]


def test_the_least_used_entry_leaves_a_full_cache(authority, tmp_path):
    with running(cache_plan([AUTHORITY], size=1), tmp_path) as cache:
        for name in ("api.example.com", "api.example.com", "www.example.com", "api.example.com"):
            ask(name)
        assert cache.sample()["misses"] == 3


def test_a_closed_upstream_is_passed_over_and_with_none_left_it_says_servfail(authority, tmp_path):
    with running(cache_plan([UPSTREAM, AUTHORITY]), tmp_path):
        assert data(ask("api.example.com")) == ["192.0.2.1"]
        assert ask("web.shop.svc.cluster.local").rcode() == dns.rcode.SERVFAIL


def test_all_servers_are_asked_at_once(authority, tmp_path):
    with (
        scripted.Server(lambda _: None, UPSTREAM) as silent,
        running(cache_plan([UPSTREAM, AUTHORITY], all_servers=True), tmp_path),
    ):
        assert data(ask("api.example.com")) == ["192.0.2.1"]
        assert wait_until(lambda: silent.queries)[0].name == "api.example.com"


def test_it_connects_again_when_cluster_dns_hangs_up(tmp_path):
    replies = iter([scripted.Server.CLOSE])
    with (
        scripted.Server(lambda q: next(replies, scripted.reply(q, "10.0.0.7")), CLUSTER_DNS),
        running(cache_plan(), tmp_path),
    ):
        assert data(ask("web.shop.svc.cluster.local")) == ["10.0.0.7"]


def test_it_exits_on_finding_a_loop(tmp_path):
    server = server_for(ServerPlan("cache", (CACHE,), (CACHE,), settings=CacheSettings(server="embedded")), tmp_path)
    server.start()
    wait_until(lambda: not server.running)
    with pytest.raises(HarnessError, match=r"exited with code 1.*Loop detected"):
        server.wait_ready()


def test_each_query_is_counted_as_received_or_as_dropped(tmp_path):
    sent, query = 60_000, dns.message.make_query("a.example", "A").to_wire()
    with running(ServerPlan("upstream", (UPSTREAM,), zone=zone("")), tmp_path) as server:
        server.send_signal(signal.SIGSTOP)
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            for _ in range(sent):
                client.sendto(query, (UPSTREAM, 53))
            server.send_signal(signal.SIGCONT)
            wait_until(lambda: (counts := server.sample()).get("queries", 0) + counts["dropped"] == sent)
        assert server.sample()["dropped"] > 0
