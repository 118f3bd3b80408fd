"""The run under Locust's own flags, web UI and workers. `locust -f THIS_FILE --help` lists dnspath's options."""

from dnspath import DnsUser


class Application(DnsUser):
    """With no tasks of its own, it takes a share of the scenario's schedule."""
