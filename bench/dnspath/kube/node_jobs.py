"""The manifests of the pods on a node's own network: its observer, and the cache that is launched for the test."""

from __future__ import annotations

from collections.abc import Sequence

from dnspath.kube.jobs import JobMaker, pod_field, program
from dnspath.kube.kubectl import Object


def observer_job(
    maker: JobMaker, number: int, node: str, command: Sequence[str], *, capture: bool, lasts_s: float
) -> Object:
    container = maker.container("observer", command, cpu="1" if maker.settings.limit_cpu else "100m")
    # NET_ADMIN is what the kernel asks for listing conntrack's table and the NAT rules; NET_RAW is for capturing.
    return _node_job(maker, number, node, container, ["NET_ADMIN", *(["NET_RAW"] if capture else [])], lasts_s)


def cache_job(
    maker: JobMaker, number: int, node: str, arguments: Sequence[str], *, notrack: bool, lasts_s: float
) -> Object:
    env = {"NODE": pod_field("spec.nodeName"), "NODE_IP": pod_field("status.hostIP")}
    command = program("cache", "--node=$(NODE)", "--listen=$(NODE_IP)", *arguments, *(["--notrack"] if notrack else []))
    container = maker.container("cache", command, cpu="1" if maker.settings.limit_cpu else "100m", env=env)
    return _node_job(maker, number, node, container, ["NET_BIND_SERVICE", *(["NET_ADMIN"] if notrack else [])], lasts_s)


def _node_job(
    maker: JobMaker, number: int, node: str, container: Object, capabilities: list[str], lasts_s: float
) -> Object:
    container["securityContext"]["capabilities"]["add"] = capabilities
    pod: Object = maker.pod(container) | {
        "nodeName": node,
        "tolerations": [{"operator": "Exists"}],
        "hostNetwork": True,
    }
    pod["securityContext"] |= {"runAsNonRoot": False, "runAsUser": 0}  # added capabilities reach no other user
    namespace = maker.settings.privileged_namespace
    return maker.job(container["name"], pod, lasts_s=lasts_s, suffix=f"-{number}", namespace=namespace)
