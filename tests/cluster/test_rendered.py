"""The output of `kube render`, applied with kubectl alone in a namespace that enforces the restricted level."""

import re

import pytest

from tests.cluster.node import NODE
from tests.cluster.using import IN_THE_CLUSTER, finish, left_behind, new_namespace, start

pytestmark = IN_THE_CLUSTER
NOBODY = "10.244.0.250"  # on the pods' bridge, and no pod's
AWKWARD_LABEL = '$(HOME) "y": [é] #1'


@pytest.fixture(scope="module")
def namespace(cluster):
    return new_namespace(cluster, "rendered", restricted=True)


def apply_and_wait(cluster, namespace, *arguments):
    """How the load's Job ended, and its log."""
    text, _ = finish(start(cluster, "render", "--namespace", namespace, *arguments))
    job = re.search(r"job/\S+-load", text)[0]
    cluster.kubectl("apply", "--filename=-", input=text)

    def ending():
        conditions = cluster.get(job, "--namespace", namespace)["status"].get("conditions", [])
        return {condition["type"] for condition in conditions} & {"Complete", "Failed"}

    (end,) = cluster.wait_until(ending)
    log = cluster.kubectl("logs", job, "--namespace", namespace)
    cluster.kubectl("delete", "--filename=-", input=text)
    cluster.wait_until(lambda: not left_behind(cluster))
    return end, log


def test_it_completes_and_its_log_ends_with_the_summary(cluster, namespace):
    end, log = apply_and_wait(
        cluster, namespace, "--duration", 2, "--arrivals", "even", "--ndots", 2, "--label", AWKWARD_LABEL
    )
    assert end == "Complete"
    summary = log.rpartition("Results: ")[2]
    assert re.search(rf"^{re.escape(AWKWARD_LABEL)} +200 ", summary, re.MULTILINE), log
    assert "onntrack not measured" in summary and "INFO" not in summary


def test_workers_find_their_master_with_no_dns_and_the_job_follows_the_limits(cluster, namespace):
    silent = [
        "--nameserver",
        NOBODY,
        "--option",
        "timeout:1",
        "--option",
        "attempts:1",
        "--name",
        "kubernetes.default.",
    ]
    load = ["--workers", 2, "--rate", 20, "--duration", 1, "--arrivals", "even"]
    end, log = apply_and_wait(cluster, namespace, *silent, *load, "--max-failed", "1%")
    assert end == "Failed"
    assert re.search(r"^as-is +20 .* 100%$", log, re.MULTILINE), log


def test_the_load_waits_for_a_launched_cache(cluster, namespace):
    cache = ["--variant", "cache", "--node", NODE, "--privileged-namespace", "default"]
    end, log = apply_and_wait(cluster, namespace, *cache, "--duration", 1, "--arrivals", "even")
    assert end == "Complete"
    assert re.search(r"^cache +100 .* 0%$", log, re.MULTILINE), log
