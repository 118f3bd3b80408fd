"""Every test runs in a network namespace with only loopback, no route out and a resolv.conf of its own."""

from hypothesis import settings

from tests.support.isolation import isolate

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_configure(config):
    isolate()  # again in each xdist worker, so that they can all listen on port 53
