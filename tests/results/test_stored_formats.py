"""A real run of format 1 that was ended by kill -9, so it still has its parts. Every later release must open it."""

from pathlib import Path

from dnspath import load
from tests.support.tools import summary

KILLED = Path(__file__).with_name("format-1-killed")


def test_an_interrupted_run_of_format_1_opens_whole():
    (run,) = summary(KILLED)
    counts = {key: run[key] for key in ("lookups", "stalled", "failed", "queries", "retransmits")}
    assert counts == {"lookups": 28, "stalled": 2, "failed": 0, "queries": 144, "retransmits": 4}
    assert (run["complete"], run["valid"], run["capture"]["unanswered"]) == (False, False, 2)
    assert (run["latency_ms"]["p50"], run["latency_ms"]["max"]) == (2.275, 1005.972)
    results = load(KILLED)
    assert [len(getattr(results, name)) for name in ("lookups", "queries", "counters", "losses")] == [28, 142, 41, 2]
