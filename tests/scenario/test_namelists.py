import json
import random
import subprocess
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnspath.engine.single import resolve_once
from dnspath.errors import InputError
from dnspath.resolver.machine import Outcome
from dnspath.resolver.profiles import load_resolver
from dnspath.scenario import namelists
from dnspath.scenario.namelists import read_names
from dnspath.scenario.workload import types_text
from tests.support.tools import need, shared, wait_until


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("names") / "names.txt"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_names(path)

    return read


def weights(names):
    return {(name.name, types_text(name.types)): name.weight for name in names.names}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plain_list_is_searched_like_an_application_would(read, encoding):
    names = read('# ours\r\n\r\n  db\t\r\napi.example.com. # theirs\r\n; old\r\n"DB",\r\n', encoding)
    assert weights(names) == {("db", "A+AAAA"): 2, ("api.example.com.", "A+AAAA"): 1}
    assert [(name.name_class, name.expect) for name in names.names] == [("service", "answer"), ("external", "answer")]


def test_dnsperf_lines_are_absolute_and_typed(read):
    names = read("; comment\ndb A\ndb.\ta\n_http._tcp.db SRV more fields\n1.2.0.192.in-addr.arpa PTR\nx TYPE65\n. NS")
    assert weights(names) == {
        ("db.", "A"): 2,
        ("_http._tcp.db.", "SRV"): 1,
        ("1.2.0.192.in-addr.arpa.", "PTR"): 1,
        ("x.", "HTTPS"): 1,
        (".", "NS"): 1,
    }
    assert {(name.name_class, name.expect) for name in names.names} == {("listed", "any")}


@pytest.mark.parametrize(("file", "count"), [("all-queries.txt", 25), ("multiple-svc.txt", 20), ("outside.txt", 8)])
def test_kubernetes_perf_test_files(file, count):
    names = read_names(shared(f"names/{file}")).names
    assert len(names) == count
    assert all(name.name.endswith(".") and len(name.types) == 1 for name in names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no names"),
        ("# nothing\n", "holds no names"),
        (".:53\n[INFO] plugin/reload: Running configuration\nCoreDNS-1.11.1\n", "add `log` to the Corefile"),
        ("Jan 01 10:00:00 node dnsmasq[8]: started, version 2.90\n", "--log-queries"),
        ("db\ndb web\n", "line 2: 'web' is not a record type"),
        ("db\n\nhttp://db/\n", "line 3: 'http://db/' is not a host name"),
        ("a..b A\n", "line 1: .* is not a host name"),
        ("bücher.example\n", "line 1: .* xn--"),
        ("192.0.2.1\n", "line 1: 192.0.2.1 is an address"),
    ],
)
def test_a_bad_list_names_its_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_too_many_names_are_refused_in_a_list_and_trimmed_in_a_log(read, monkeypatch):
    monkeypatch.setattr(namelists, "MAX_NAMES", 2)
    with pytest.raises(InputError, match="line 4: over 2 different names"):
        read("a\nb\na\nc\n")
    names = read("".join(f"dnsmasq: query[A] {name}.test from 10.0.0.1\n" for name in "abbcc"))
    assert weights(names) == {("b.test.", "A"): 2, ("c.test.", "A"): 2}
    assert "2 most frequent" in names.notes[-1]


ZONE = ("db.shop.svc.k8s.test", "web.front.svc.k8s.test", "api.example.com", "wiki.corp.example", "example.com")


def walk(name, namespace="shop"):
    conf = f"search {namespace}.svc.k8s.test svc.k8s.test k8s.test corp.example lan.example\noptions ndots:5\n"
    for step in load_resolver("glibc", conf.encode()).candidates(name):
        yield step
        if step in ZONE:
            return


def coredns_log(lookups, seed=0):
    """Shuffled, which is worse than any interleaving of clients."""
    queries = [(step, kind) for name, namespace in lookups for step in walk(name, namespace) for kind in ("A", "AAAA")]
    random.Random(seed).shuffle(queries)
    return [
        f'[INFO] 10.0.0.7:{1024 + n} - {n} "{kind} IN {step}. udp 41 false 512" '
        f"{'NOERROR' if step in ZONE else 'NXDOMAIN'} qr,aa,rd 106 0.0001s\n"
        for n, (step, kind) in enumerate(queries)
    ]


NAMES = ("api.example.com", "api.example.com.", "example.com", "web.front", "web.front.svc.k8s.test", "wiki", "api")


@given(st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from(("shop", "other"))), min_size=1, max_size=12))
def test_folding_undoes_the_search(read, lookups):
    expected = Counter((name, "A+AAAA") for name, _ in lookups)
    assert weights(read("".join(coredns_log(lookups)))) == expected


def test_a_name_found_at_the_first_step_stays_that_one_query(read):
    names = read("".join(coredns_log([("db", "shop")] * 3 + [("db.shop", "other")] * 2)))
    assert weights(names) == {("db.shop.svc.k8s.test.", "A+AAAA"): 3, ("db.shop", "A+AAAA"): 2}
    assert names.notes[0].endswith("14 logged queries were 5 lookups of 2 names")


def test_one_replicas_share_of_the_queries_keeps_the_proportions(read):
    lines = coredns_log([("api.example.com", "shop")] * 600 + [("web.front", "shop")] * 200)
    found = weights(read("".join(lines[::2])))
    assert found["api.example.com", "A+AAAA"] == pytest.approx(300, rel=0.15)
    assert found["web.front", "A+AAAA"] == pytest.approx(100, rel=0.2)
    assert not any("example.com." in name.removesuffix(".") for name, _ in found)


def test_a_search_domain_that_says_nodata_adds_no_lookups(read):
    lines = coredns_log([("api.example.com", "shop")] * 2)
    lines = [line.replace("NXDOMAIN", "NOERROR") if ".corp.example." in line else line for line in lines]
    assert weights(read("".join(lines))) == {("api.example.com", "A+AAAA"): 2}


def test_dnsmasq_answers_from_any_hosts_file(read):
    replies = {
        "db.shop.svc.k8s.test": "/etc/dnsmasq.d/services {} is 192.0.2.1",
        "db.other.svc.k8s.test": "reply {} is NXDOMAIN",
        "db.svc.k8s.test": "reply {} is NXDOMAIN",
    }
    lines = [line.format(name) for name, said in replies.items() for line in ("query[A] {} from 10.0.0.7", said)]
    names = read("".join(f"Jan 01 10:00:00 node dnsmasq[8]: {line}\n" for line in lines))
    assert weights(names) == {("db", "A"): 1, ("db.shop.svc.k8s.test.", "A"): 1}


def test_comments_need_no_space_and_do_not_make_a_list_a_log(read):
    assert weights(read("# for dnsmasq: ours\ndb ;old\nweb A ;new\n")) == {("db", "A+AAAA"): 1, ("web.", "A"): 1}


def test_a_log_pasted_from_a_wiki(read):
    first, *others = coredns_log([("web.front", "shop")])
    pasted = first.replace(" ", "\xa0").replace('"', "\u201c", 1).replace('"', "\u201d")
    assert weights(read("".join([pasted, *others]))) == {("web.front", "A+AAAA"): 1}


def test_a_log_in_colour(read):
    text = "".join(coredns_log([("web.front", "shop")])).replace("NXDOMAIN", "\x1b[1;31mNXDOMAIN\x1b[0m")
    assert weights(read(text)) == {("web.front", "A+AAAA"): 1}


def test_wrapped_lines_retransmits_and_noise(read):
    lines = coredns_log([("api.example.com", "shop")])
    noise = [
        ".:53\nCoreDNS-1.14.0\n[ERROR] plugin/errors: 2 x.test. A: read udp: i/o timeout\n",
        '[INFO] 127.0.0.1:1 - 1 "HINFO IN 123.456. udp 57 false 512" NXDOMAIN qr,rd,ra 132 0.01s\n',
        '[INFO] [fd00::7]:1 - 2 "A IN a\\032b. udp 57 false 512" NXDOMAIN qr,rd,ra 132 0.01s\n',
    ]
    wrapped = [json.dumps({"log": line}) + "\n" for line in lines]
    names = read("".join([*noise, *wrapped, *(f"[pod/coredns] 2026-01-01T00:00:00Z {line}" for line in lines)]))
    assert weights(names) == {("api.example.com", "A+AAAA"): 1}
    assert "left out 1 lookups" in names.notes[1]


@pytest.mark.parametrize("server", ["dnsmasq", "coredns"])
def test_a_real_servers_log_gives_back_the_lookups(server, tmp_path):
    log, hosts, corefile = tmp_path / "log", tmp_path / "hosts", tmp_path / "Corefile"
    hosts.write_text("".join(f"192.0.2.1 {name}\n2001:db8::1 {name}\n" for name in ZONE))
    missing = "template ANY ANY {\nmatch ^(.*[.])?(test|example|nothing)[.]$\nrcode NXDOMAIN\nfallthrough\n}"
    corefile.write_text(
        f"{' '.join(ZONE)} {{\nbind 127.0.0.11\nlog\nhosts {hosts}\n}}\n. {{\nbind 127.0.0.11\nlog\n{missing}\n}}\n"
    )
    dnsmasq = ["-d", "-C/dev/null", "-R", "-h", f"-H{hosts}", "-z", "-a127.0.0.11", "--address=/#/", "--log-queries"]
    conf = b"nameserver 127.0.0.11\nsearch shop.svc.k8s.test svc.k8s.test k8s.test corp.example\noptions ndots:5\n"
    resolver = load_resolver("glibc", conf)
    lookups = {("api.example.com", "A+AAAA"): 3, ("web.front", "A"): 2, ("nothing", "A+AAAA"): 1}
    command = [need(server), *(dnsmasq if server == "dnsmasq" else ["-conf", corefile])]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            wait_until(lambda: resolve_once(resolver, "ready.test.", (13,))[0].outcome != Outcome.UNREACHABLE)
            for (name, types), count in lookups.items():
                for _ in range(count):
                    resolve_once(resolver, name, (1,) if types == "A" else (1, 28))
            resolve_once(resolver, "done.test.", (13,))
            wait_until(lambda: "done.test" in log.read_text())
        finally:
            process.kill()
    assert weights(read_names(log)) == lookups


LABELS = st.lists(st.sampled_from(["a", "B", "svc", "k8s", "", "*", "\\032", "\xe9", "x" * 64]), max_size=6).map(
    ".".join
)
LOG_LINES = st.builds(
    str.format,
    st.sampled_from(
        ['10.0.0.7:9 - 9 "{1} IN {0}. udp 41 false 512" {2}', "query[{1}] {0} from x", ": reply {0} is {2}"]
    ),
    LABELS,
    st.sampled_from(["A", "AAAA", "SRV", "65", "99999", "NONE", "x"]),
    st.sampled_from(["NOERROR", "NXDOMAIN", "-"]),
)


@given(st.text(st.sampled_from('ab. A\t\n;#"-[]query IN from'), max_size=60) | st.lists(LOG_LINES).map("\n".join))
def test_any_text_gives_names_or_one_clear_error(read, text):
    try:
        assert read(text).names
    except InputError as error:
        assert "names.txt" in str(error)
