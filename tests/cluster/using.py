"""Using dnspath in the test cluster, as an operator with kubectl would."""

import contextlib
import json
import subprocess
import sys

import pytest

from tests.cluster.cluster import SERVICE_IP
from tests.cluster.images import IMAGE
from tests.support.tools import DNSPATH

# The first test also waits for the cluster and the image.
IN_THE_CLUSTER = [pytest.mark.cluster, pytest.mark.timeout(600)]

_NEIGHBOUR = f"""
import dns.message, dns.query, time
while True:
    dns.query.udp(dns.message.make_query("private.example", "A"), "{SERVICE_IP}")
    time.sleep(0.2)
"""


def start(cluster, command, *arguments, environ=None):
    """`dnspath kube COMMAND`, in a process group of its own as under a shell."""
    return subprocess.Popen(
        [*cluster.enter_network, *DNSPATH, "kube", command, "--image", IMAGE, *map(str, arguments)],
        env=cluster.environ | (environ or {}),
        cwd=cluster.state,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    )


def finish(process, expect=0):
    """Its standard output and standard error."""
    printed, said = process.communicate()
    assert process.returncode == expect and "Traceback" not in said, f"exit {process.returncode}\n{printed}\n{said}"
    return printed, said


def read_until(process, words):
    lines = []
    for line in process.stderr:
        lines.append(line)
        if words in line:
            return "".join(lines)
    pytest.fail(f"it ended without saying {words!r}:\n{''.join(lines)}")


def new_namespace(cluster, name, *, restricted=False):
    cluster.kubectl("create", "namespace", name)
    if restricted:
        cluster.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    cluster.wait_until(lambda: cluster.get("serviceaccounts", "--namespace", name)["items"])
    return name


def left_behind(cluster):
    kinds = "jobs,pods,configmaps,services,endpointslices,networkpolicies"
    names = cluster.kubectl("get", kinds, "--all-namespaces", "--output=name").split()
    tables = cluster.on_node("nft", "list", "tables").splitlines()
    listeners = cluster.on_node("ss", "--no-header", "--listening", "--udp", "--numeric", "sport", "53").splitlines()
    return [name for name in names + tables if "dnspath" in name] + listeners


def manifests(folder):
    runs = (json.loads(path.read_text()) for path in folder.glob("*/manifest.json"))
    return {run["variant"]: run for run in runs}


@contextlib.contextmanager
def neighbour(cluster):
    """Another client of cluster DNS."""
    with subprocess.Popen([*cluster.enter_network, sys.executable, "-c", _NEIGHBOUR]) as process:
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def dropping_queries(cluster, servers, one_in):
    """Drops pods' queries as they enter the node. What it yields holds, afterwards, the count for each server."""
    rules = "".join(
        f"iifname cni0 ip daddr {server} udp dport 53 numgen inc mod {one_in} == 0 counter drop;" for server in servers
    )
    cluster.on_node(
        "nft", f"add table ip fault {{ chain loss {{ type filter hook prerouting priority raw; {rules} }}; }}"
    )
    dropped = {}
    try:
        yield dropped
        listed = json.loads(cluster.on_node("nft", "--json", "list table ip fault"))["nftables"]
        steps = (step for entry in listed for step in entry.get("rule", {}).get("expr", []))
        dropped.update(zip(servers, (step["counter"]["packets"] for step in steps if "counter" in step), strict=True))
    finally:
        cluster.on_node("nft", "delete table ip fault")
