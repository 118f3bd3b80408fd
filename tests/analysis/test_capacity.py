import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnspath.analysis.capacity import RESOLUTION, Limits, Search, Step, judge

LIMITS = Limits(max_p99_s=0.02, max_stalled=0.001, max_failed=0.001, max_lost=0.0001)
NO_SOCKETS = {"problems": ["5% of the lookups did not start"], "not_started": {"ports": 500}}


def step(p99_ms=1, lag_ms=0.1, cpu_s=1, waited_s=0.1, servers=None, **figures):
    summary = {"lookups": 10_000, "stalled": 0, "failed": 0, "problems": [], "not_started": {}, "stopped": None}
    summary |= {"capture": None, "conntrack": None, "latency_ms": {"p99": p99_ms}, "lag_ms": {"p99": lag_ms}, **figures}
    window = {"start_us": 0, "end_us": 5_000_000}
    return judge(
        2000,
        summary,
        {"window": window, "workers": {"0": {"cpu_s": cpu_s, "waited_for_cpu_s": waited_s}}, "servers": servers or {}},
        LIMITS,
    )


@pytest.mark.parametrize(
    ("figures", "culprit"),
    [
        ({"stalled": 10}, None),
        ({"stalled": 11}, "path"),
        ({"failed": 11}, "path"),
        ({"capture": {"unanswered": 3, "queries": 20_000}}, "path"),
        ({"p99_ms": 30}, "path"),
        ({"p99_ms": 30, "cpu_s": 4.8}, "generator"),
        ({"p99_ms": 30, "lag_ms": 25}, "generator"),
        ({"p99_ms": 30, "lag_ms": 6}, "path"),
        ({"p99_ms": 30, "lag_ms": 6, "waited_s": 1.5}, "generator"),
        ({"p99_ms": 300, "lag_ms": 6, "waited_s": 1.5}, "path"),
        (NO_SOCKETS, "generator"),
        ({**NO_SOCKETS, "stalled": 5000}, "path"),
        ({**NO_SOCKETS, "stalled": 5000, "problems": ["its own receive buffer was full"]}, "generator"),
        ({"stalled": 5000, "servers": {"dns-1": {"stand_in": True, "dropped": 9}}}, "stand-in"),
    ],
)
def test_what_gave_out(figures, culprit):
    assert step(**figures).culprit == culprit


def test_a_rate_that_held_only_because_the_step_was_short_gets_a_warning():
    assert step(conntrack={"peak_entries": 40_000, "limit": 262_144}).reason == ""
    filling = step(conntrack={"peak_entries": 50_000, "limit": 262_144})
    assert "may fill the table" in Search(2000, 2000, [filling]).verdict()


@given(st.floats(1, 300_000))
def test_the_search_closes_in_on_the_true_capacity(true_rate):
    search = Search(500, 200_000)
    while rate := search.next_rate():
        search.steps.append(Step(rate, None if rate <= true_rate else "path", ""))
    assert len(search.steps) <= 14
    if true_rate < 500:
        assert search.held is None
    else:
        assert search.held <= true_rate
        assert min(true_rate, 200_000) <= search.held * RESOLUTION
