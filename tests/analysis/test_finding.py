import pytest

from dnspath.analysis.finding import find
from dnspath.analysis.groups import group_runs
from tests.analysis.folders import (
    EXTERNAL,
    HEALTHY,
    REFUSED,
    STALLED,
    START_US,
    latencies,
    lookups,
    losses,
    samples,
    write_run,
)

POINTS = {
    "pods": {"role": "client", "node": "node-a"},
    "uplink-a": {"role": "node", "node": "node-a"},
    "uplink-b": {"role": "node", "node": "node-b"},
    "dns-1": {"role": "server", "node": "node-b"},
    "upstream": {"role": "upstream", "node": "upstream"},
}
ON_THE_LINK = losses(60, last_seen="uplink-a", missing_at="uplink-b")
IN_THE_NODE = losses(60, last_seen="pods", missing_at="uplink-a")
AT_THE_SERVER = losses(60, "never_answered", last_seen="dns-1")
OUTSIDE_STALLS = [(HEALTHY, latencies(1000)), (EXTERNAL._replace(stalled=True), [5e6] * 1000)]
OUTSIDE_FAILS = [
    (HEALTHY, latencies(1000)),
    (EXTERNAL._replace(stalled=True, failed=True, outcome="timeout"), [1e7] * 1000),
]
TIMED_OUT = STALLED._replace(failed=True, outcome="nxdomain")


def finding(*runs):
    return find(group_runs(runs))


def pairs(replies):
    """Sixty sockets that sent two queries and got this many replies."""
    query = {"worker": 0, "socket": 1, "sent_us": START_US, "retransmit": False}
    return [query | {"lookup": n, "wait_us": 100 if half < replies else None} for n in range(60) for half in (0, 1)]


def rises(source="conntrack", **counters):
    return [row for name, rise in counters.items() for row in samples(name, [0, rise], source=source)]


def test_the_winner_comes_with_its_bound_and_its_odds(tmp_path):
    found = finding(
        write_run(tmp_path, "direct", lookups(5000, 150)),
        write_run(tmp_path, "masquerade", lookups(5000, 160)),
        write_run(tmp_path, "nodelocal", lookups(5000)),
    )
    assert (found.headline, found.best) == ("direct and masquerade stall; nodelocal does not.", ["nodelocal"])
    assert found.evidence == [
        "masquerade: 160 of 5,000 lookups stalled (3.2%), typically for 5.00 s.",
        "nodelocal: no stalls in 5,000 lookups, so under 0.060% at 95% confidence.",
        "The gap is beyond chance (p < 0.001; 1 run of each).",
        "direct and masquerade cannot be told apart.",
    ]


@pytest.mark.parametrize(
    ("one", "other", "best", "headline"),
    [
        (lookups(stalled=2), lookups(), [], "cannot be told apart"),
        (lookups(stalled=70), lookups(stalled=55), [], "All variants stall"),
        (lookups(median_ms=1.3), lookups(), [], "cannot be told apart"),
        (lookups(stalled=60, median_ms=20), lookups(stalled=60), ["other"], "All variants stall alike; other is"),
        (lookups(median_ms=20), lookups(), ["other"], "other is faster: p50"),
        ([(EXTERNAL, latencies(2000))], lookups(), ["other"], "2.0 a lookup against 8.0"),
        (lookups(stalled=60), [(REFUSED, latencies(2000, 0.1))], ["one"], "other fails"),
        (lookups(stalled=600), [*lookups(1900), (REFUSED, latencies(100, 0.1))], [], "No variant is sound"),
        ([(REFUSED, latencies(2000, 9))], [(REFUSED, latencies(2000, 0.1))], [], "All variants fail"),
    ],
)
def test_ranking(tmp_path, one, other, best, headline):
    found = finding(write_run(tmp_path, "one", one), write_run(tmp_path, "other", other))
    assert found.best == best
    assert headline in found.headline


def test_of_two_cures_the_slow_one_is_not_best(tmp_path):
    sides = {"broken": lookups(stalled=60), "slow": lookups(median_ms=600), "quick": lookups()}
    found = finding(*(write_run(tmp_path, name, rows) for name, rows in sides.items()))
    assert (found.headline, found.best) == ("broken stalls; slow and quick do not.", ["quick"])


def test_one_burst_is_not_proof(tmp_path):
    burst = write_run(tmp_path, "one", lookups(stalled=30), spec={"load": {"duration": 0.04}})
    found = finding(burst, write_run(tmp_path, "other", lookups(median_ms=9), spec={"load": {"duration": 0.04}}))
    assert found.best == [] and "could be chance" in " ".join(found.evidence)


def test_a_noisy_machine_makes_no_winner(tmp_path):
    noisy = write_run(tmp_path, "one", lookups(median_ms=3), lag_us=20_000)
    assert finding(noisy, write_run(tmp_path, "other")).best == []


def test_repeats_show_a_small_difference_in_speed(tmp_path):
    sides = {"one": 1.3, "other": 1.0}
    found = finding(*(write_run(tmp_path, v, lookups(200, 0, ms, n)) for n in range(5) for v, ms in sides.items()))
    assert found.best == ["other"] and "p = 0.004" in found.evidence[0]


def test_an_invalid_run_never_wins(tmp_path):
    found = finding(write_run(tmp_path, "one", lookups(stalled=60)), write_run(tmp_path, "other", lag_us=90_000))
    assert found.best == [] and "other is left out" in found.evidence[-1]


def test_a_sweep_compares_variants_within_each_cell(tmp_path):
    stalls = {("direct", 5): 90, ("cache", 5): 0, ("direct", 2): 0, ("cache", 2): 0}
    found = finding(
        *(write_run(tmp_path, v, lookups(2000, n), spec={"cell": {"ndots": d}}) for (v, d), n in stalls.items())
    )
    assert (found.headline, found.best) == ("cache does best in 1 of the sweep's 2 cells.", ["cache ndots=5"])


@pytest.mark.parametrize(
    ("kind", "rows", "tables"),
    [
        ("link_loss", None, {"losses": ON_THE_LINK, "counters": rises(clash_resolve=900)}),
        ("table_full", None, {"losses": IN_THE_NODE, "counters": rises(drop=60, insert_failed=0)}),
        ("table_full", None, {"counters": rises(early_drop=4000)}),
        ("long_chains", None, {"losses": IN_THE_NODE, "counters": rises(insert_failed=60, chain_toolong=60)}),
        (
            "nat_collision",
            None,
            {"losses": IN_THE_NODE, "counters": rises(drop=60, insert_failed=60), "queries": pairs(0)},
        ),
        ("race", None, {"losses": IN_THE_NODE, "counters": rises(drop=60, insert_failed=60), "queries": pairs(1)}),
        ("race", None, {"losses": IN_THE_NODE, "counters": rises(clash_resolve=900), "queries": pairs(1)}),
        ("nat_collision", None, {"counters": rises(insert_failed=60, clash_resolve=900), "queries": pairs(1)}),
        ("node_drop", None, {"losses": IN_THE_NODE, "counters": rises(drop=1)}),
        ("server_overload", None, {"losses": AT_THE_SERVER, "counters": rises("udp", receive_buffer_errors=60)}),
        ("server_down", None, {"losses": AT_THE_SERVER, "counters": rises("udp", no_ports=60)}),
        ("server_silent", None, {"losses": losses(60, "late"), "counters": rises("udp", no_ports=60)}),
        ("node_drop", None, {"losses": losses(60, last_seen="uplink-a:veth1", missing_at="uplink-a")}),
        ("server_silent", None, {"losses": AT_THE_SERVER}),
        ("upstream", OUTSIDE_FAILS, {"losses": AT_THE_SERVER}),
        ("upstream", [(TIMED_OUT, [1e7] * 60)], {"losses": losses(60, "never_answered", last_seen="upstream")}),
        ("not_found", [(REFUSED._replace(outcome="nxdomain"), latencies(100))], {}),
        ("upstream_loss", OUTSIDE_STALLS, {"losses": AT_THE_SERVER}),
        ("upstream_limit", None, {"counters": rises("nic", linklocal_allowance_exceeded=70)}),
        ("server_down", None, {"losses": losses(60, "icmp")}),
        ("wrong_source", None, {"losses": losses(60, "wrong_source")}),
        ("unplaced", None, {"losses": losses(60, "unknown")}),
        ("unplaced", None, {"counters": rises(clash_resolve=900), "queries": pairs(1)}),
        ("refused", [(REFUSED, latencies(100))], {}),
        ("servfail", [(REFUSED._replace(outcome="servfail"), latencies(100))], {}),
        ("wrong_answer", [(REFUSED._replace(outcome="wrong_address"), latencies(100))], {}),
        ("slow", [(HEALTHY, latencies(100, 200))], {}),
    ],
)
def test_the_cause_follows_the_evidence(tmp_path, kind, rows, tables):
    run = write_run(tmp_path, rows=rows or lookups(stalled=60), facts={"captures": POINTS}, tables=tables)
    assert [cause.kind for cause in finding(run).causes] == [kind]


def test_queries_that_multiply_and_never_leave_are_a_loop(tmp_path):
    servers = {"dns-1": {"role": "cluster-dns", "queries": 1000}, "upstream": {"role": "upstream", "queries": 0}}
    (cause,) = finding(write_run(tmp_path, rows=[(REFUSED, latencies(100))], facts={"servers": servers})).causes
    assert cause.kind == "loop" and "5.0 times" in cause.evidence


def test_a_declared_fault_is_no_evidence(tmp_path):
    facts = {"faults": {"loss": {"kind": "loss", "description": "0.3% lost between the nodes", "dropped": 60}}}
    assert [cause.kind for cause in finding(write_run(tmp_path, rows=lookups(stalled=60), facts=facts)).causes] == [
        "unplaced"
    ]


def test_a_cache_is_advised_only_where_there_is_none(tmp_path):
    def advice(servers):
        facts = {"captures": POINTS, "servers": servers}
        run = write_run(tmp_path, rows=lookups(stalled=60), facts=facts, tables={"losses": ON_THE_LINK})
        return finding(run).causes[0].advice

    assert "node-local cache" in advice({}) and "node-local cache" not in advice({"cache": {"role": "cache"}})


def test_the_search_list_is_blamed_only_where_it_matters(tmp_path):
    healthy = [(EXTERNAL, latencies(2000))]
    assert finding(write_run(tmp_path, rows=healthy)).causes == []
    lossy = write_run(tmp_path, rows=[*healthy, (STALLED, [5e6] * 60)])
    assert "8.0 queries" in finding(lossy).causes[1].evidence
