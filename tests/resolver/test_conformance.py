"""The real glibc, musl 1.2.5, musl 1.2.3 and Go, beside their profiles, on real sockets.

DNSPATH_CONFORMANCE_SEEDS=1000:1500 runs other random cases.
"""

import os

import pytest

from dnspath.resolver.machine import Outcome
from dnspath.resolver.profiles import PROFILES
from tests.resolver import duel
from tests.resolver.cases import WRITTEN, random_case
from tests.resolver.simulation import simulate

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

_LONGEST_CASE_S = 9


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    return duel.build_clients(tmp_path_factory.mktemp("clients"))


def assert_all_agree(clients, duels):
    differences = duel.disagreements(clients, duels)
    assert not differences, "\n\n".join(f"{key}: {text}" for key, text in differences.items())


def test_written_cases(clients):
    assert len(WRITTEN) >= 40
    assert_all_agree(clients, {(name, p): (p, case) for name, case in WRITTEN.items() for p in PROFILES})


def test_random_cases(clients):
    first, last = map(int, os.environ.get("DNSPATH_CONFORMANCE_SEEDS", "0:100").split(":"))
    duels = {(seed, profile): (profile, random_case(seed)) for seed in range(first, last) for profile in PROFILES}
    short = {key: pair for key, pair in duels.items() if simulate(*pair)[1].time_s < _LONGEST_CASE_S}
    assert len(short) > 0.9 * len(duels)
    assert_all_agree(clients, short)


def test_the_comparison_tells_the_resolvers_apart(clients):
    """Each profile meets another's real client, on a case where those two differ."""
    swapped = {"glibc": clients["musl"], "musl": clients["musl-1.2.3"], "go": clients["glibc"]}
    cases = {"glibc": "suffix-nodata", "musl": "suffix-truncate", "go": "go-without-edns"}
    duels = {profile: (profile, WRITTEN[name]) for profile, name in cases.items()}
    assert duel.disagreements(swapped, duels).keys() == duels.keys()


def test_the_comparison_notices_waits_outcomes_and_addresses():
    real = duel.Run([("ok", 1.0, ["192.0.2.1"])], [(0, "query"), (1.0, "query")])
    ours = duel.Run([(Outcome.ANSWER, 1.0, ["192.0.2.1"])], real.queries)
    assert duel.agree("glibc", real, ours)
    for wrong in (
        ours._replace(queries=[(0, "query"), (0.5, "query")]),
        ours._replace(lookups=[(Outcome.ANSWER, 1.5, ["192.0.2.1"])]),
        ours._replace(lookups=[(Outcome.ANSWER, 1.0, ["192.0.2.2"])]),
        ours._replace(lookups=[(Outcome.NXDOMAIN, 1.0, ["192.0.2.1"])]),
    ):
        assert not duel.agree("glibc", real, wrong)
