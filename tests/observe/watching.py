"""Starting observers on the test's own loopback, and asking questions there."""

import contextlib
import socket

import dns.message

from dnspath.observe.launch import Observers
from dnspath.results.folder import create_run
from dnspath.results.stored import StoredRun


def new_run(parent):
    return create_run(parent, {"variant": "test"}, place="host")


@contextlib.contextmanager
def capturing(run_dir, **options):
    with Observers(run_dir) as observers:
        observers.capture("client", **{"role": "client", "node": "here", "interface": None, **options})
        observers.wait_ready()
        yield observers


def counts(run_dir, *names):
    facts = StoredRun(run_dir).manifest["captures"]["client"]
    return tuple(facts[name] for name in names or ("queries", "responses", "unanswered", "retransmits"))


def client(address, *, ttl=None, kind=socket.SOCK_DGRAM):
    ipv6 = ":" in address
    sock = socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET, kind)
    if ttl:
        sock.setsockopt(*((socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS) if ipv6 else (0, socket.IP_TTL)), ttl)
    sock.settimeout(20)
    sock.connect((address, 53))
    return sock


def ask(address, name, *, sends=1, replies=1, ttl=None, tcp=False):
    with client(address, ttl=ttl, kind=socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM) as sock:
        wire = dns.message.make_query(name, "A").to_wire(prepend_length=tcp)
        for _ in range(sends):
            sock.send(wire)
        for _ in range(replies):
            sock.recv(65535)
