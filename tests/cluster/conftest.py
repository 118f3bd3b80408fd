"""One cluster serves all the tests here. `make test-cluster` fetches what it needs, then runs them."""

import os

import pytest

from tests.cluster import prepare
from tests.cluster.cluster import running_cluster


@pytest.fixture(scope="session")
def cluster():
    unprepared = None if prepare.is_prepared() else "run `python -m tests.cluster.prepare` first"
    if reason := prepare.what_is_missing() or unprepared:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with running_cluster() as running:
        yield running
