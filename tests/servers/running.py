"""Servers on loopback, and asking them with dnspython."""

import contextlib

import dns.message
import dns.query

from dnspath.scenario.servers import CacheSettings
from dnspath.servers.catalog import choose
from dnspath.servers.plan import ServerPlan
from dnspath.servers.process import Server
from dnspath.servers.zone import Zone, make_rdata

CACHE, CLUSTER_DNS, UPSTREAM = "127.0.0.21", "127.0.0.22", "127.0.0.23"


def zone(origin, *records, ttl_s=30):
    made = Zone(origin, ttl_s)
    for record in records:
        name, record_type, data = record.split(None, 2)
        made.add(name, make_rdata(record_type, data))
    return made


def cache_plan(upstreams=(UPSTREAM,), **settings):
    settings = CacheSettings.model_validate({"server": "embedded", **settings})
    return ServerPlan("cache", (CACHE,), upstreams, (CLUSTER_DNS,), settings=settings, loop_check=False)


def server_for(plan, parent):
    folder = parent / plan.listen[0].ljust(120, "_")  # too long for a Unix socket's path
    return Server(plan.role, choose(plan).set_up(plan, folder), parent / f"{plan.listen[0]}.log")


@contextlib.contextmanager
def running(plan, parent):
    server = server_for(plan, parent)
    server.start()
    try:
        server.wait_ready()
        yield server
    finally:
        server.stop()


def ask(name, record_type="A", at=CACHE, tcp=False, **options):
    query = dns.message.make_query(name, record_type, **options)
    return (dns.query.tcp if tcp else dns.query.udp)(query, at, timeout=15)


def data(response):
    return [rdata.to_text() for rrset in response.answer for rdata in rrset]
