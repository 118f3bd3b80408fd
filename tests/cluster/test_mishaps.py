"""What befalls a run in production: a poor connection, other clients of the DNS, and an eviction."""

import json
import shutil

from tests.cluster.using import IN_THE_CLUSTER, finish, left_behind, neighbour, read_until, start
from tests.support.tools import summary

pytestmark = IN_THE_CLUSTER

# Each request that changes something is carried out, and the first time its answer is lost.
FLAKY_KUBECTL = """#!/bin/bash
case " $* " in *" create "* | *" exec "* | *" delete "*) ;; *) exec {real} "$@" ;; esac
input=$(cat)
seen={folder}/$(echo "$* $input" | md5sum | cut -c1-32)
[ -e "$seen" ] && exec {real} "$@" <<<"$input"
touch "$seen"
{real} "$@" <<<"$input" >/dev/null 2>&1
echo "error: unexpected EOF" >&2
exit 1
"""


def test_lost_answers_change_nothing_and_other_clients_queries_are_not_the_loads(cluster, tmp_path):
    path, kubectl, out = cluster.environ["PATH"], tmp_path / "kubectl", tmp_path / "out"
    kubectl.write_text(FLAKY_KUBECTL.format(real=shutil.which("kubectl", path=path), folder=tmp_path))
    kubectl.chmod(0o755)
    load = ["--variant", "service", "--rate", 20, "--duration", 2, "--arrivals", "even", "--out", out]
    with neighbour(cluster):
        finish(start(cluster, "run", *load, environ={"PATH": f"{tmp_path}:{path}"}))
    (run,) = summary(out)
    assert run["complete"] and (run["lookups"], run["queries"], run["capture"]["queries"]) == (40, 160, 160)
    assert run["servers"]["cluster_dns_queries_per_lookup"] is None
    assert "other clients" in run["not_measured"]["cluster_dns_queries"]
    assert left_behind(cluster) == []


def test_an_evicted_worker_ends_the_test_and_what_was_measured_is_kept_as_invalid(cluster, tmp_path):
    process = start(cluster, "run", "--workers", 2, "--rate", 20, "--duration", 60, "--no-observe", "--out", tmp_path)
    read_until(process, " lookups, 0 stalled")
    name = cluster.get("pods", "--selector=dnspath/role=worker")["items"][0]["metadata"]["name"]
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    cluster.kubectl("create", f"--raw=/api/v1/namespaces/default/pods/{name}/eviction", "--filename=-", input=eviction)
    _, said = finish(process, expect=4)
    (run,) = summary(tmp_path)
    # A pod that goes between two looks leaves only its Job to tell of it.
    assert "was removed from its node" in said or "was deleted" in said
    assert not run["valid"] and 50 < run["lookups"] < 2000
    assert left_behind(cluster) == []
