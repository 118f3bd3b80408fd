import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnspath.units import format_ms, format_share, parse_duration_s, parse_share

NEARLY_NUMBERS = st.lists(st.sampled_from([*"0123456789.-+e% ٣²_", "ms", "s", "m", "h", "µs", "inf", "e999"])).map(
    "".join
)


@pytest.mark.parametrize(
    ("text", "seconds"), [("10", 10), (" 250MS ", 0.25), ("1m30s", 90), ("1.5 h", 5400), ("20us", 2e-5), (2.5, 2.5)]
)
def test_durations(text, seconds):
    assert parse_duration_s(text) == pytest.approx(seconds)


@pytest.mark.parametrize(("text", "share"), [("0.3%", 0.003), ("0.003", 0.003), ("100 %", 1), (0, 0)])
def test_shares(text, share):
    assert parse_share(text) == pytest.approx(share)


@pytest.mark.parametrize(("parse", "most"), [(parse_duration_s, math.nextafter(math.inf, 0)), (parse_share, 1)])
@given(text=NEARLY_NUMBERS | st.text())
def test_any_text_gives_a_value_in_range_or_a_message_that_quotes_it(parse, most, text):
    try:
        outcome = parse(text)
    except ValueError as error:
        outcome = str(error)
    assert outcome.startswith(repr(text)) if isinstance(outcome, str) else 0 <= outcome <= most


@given(st.floats(1, 1e6))
def test_a_printed_time_reads_back_to_three_digits(milliseconds):
    assert parse_duration_s(format_ms(milliseconds)) * 1000 == pytest.approx(milliseconds, rel=0.0051)


@given(st.integers(1, 10**9 - 1), st.integers(1, 10**9))
def test_some_but_not_all_never_prints_as_none_or_all(some, others):
    assert 0 < parse_share(format_share(some / (some + others))) < 1
