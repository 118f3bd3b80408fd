"""A test as the user asked for it, and the manifests that each of its runs needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from dnspath.errors import InputError
from dnspath.kube import pod_dns
from dnspath.kube.discovery import DEFAULT_SERVICE
from dnspath.kube.jobs import JobMaker
from dnspath.kube.kubectl import Kubectl, Object
from dnspath.kube.like import read_likeness
from dnspath.kube.load_jobs import Load
from dnspath.kube.node_jobs import cache_job
from dnspath.kube.paths import DnsPath
from dnspath.kube.settings import PodSettings
from dnspath.scenario.files import load_scenario
from dnspath.scenario.model import RunSpec, Scenario
from dnspath.scenario.overrides import scenario_from_flags
from dnspath.scenario.pod import Pod
from dnspath.scenario.workload import Name

_EVERY_CLUSTERS_NAME = "kubernetes.default"


def scenario_for_cluster(name_or_path: str | None, flags: Mapping[str, Any]) -> tuple[Scenario, tuple[str, ...]]:
    """With no names, it asks for one that is found inside every cluster, whatever the cluster's domain."""
    scenario, notes = scenario_from_flags(name_or_path, flags)
    written = load_scenario(name_or_path)
    is_named = flags.get("name") or flags.get("names") or written.names
    if not is_named and scenario.pod.search is None and not scenario.sweep.search:  # else only the full name will do
        scenario = scenario.model_copy(update={"names": (Name.model_validate(_EVERY_CLUSTERS_NAME),)})
        notes = (f"no names were given, so the load asks for {_EVERY_CLUSTERS_NAME}; give yours with --name",)
    if written.model_fields_set & {"lab", "variants"}:
        notes += ("the scenario's `lab` and `variants` are for the lab; in a cluster, --variant chooses the paths",)
    return scenario, notes


@dataclass(frozen=True)
class Request:
    scenario: Scenario
    settings: PodSettings
    kubectl: Kubectl
    variants: tuple[str, ...] = ()
    nameservers: tuple[str, ...] = ()  # of the as-is variant, in place of kubelet's
    label: str | None = None
    like: str | None = None
    like_labels: tuple[str, ...] = ()
    observe: bool = False
    dns_service: str = DEFAULT_SERVICE
    cache_upstreams: tuple[str, ...] = ()

    @property
    def has_own_dns(self) -> bool:
        pod = self.scenario.pod
        return bool(self.like or self.nameservers or pod_dns.own_dns(pod) != pod_dns.own_dns(Pod()))

    def made_like(self, kubectl: Kubectl) -> tuple[Request, list[str]]:
        """With the node, DNS settings and labels of the --like pod, and what the user should know about those."""
        if self.like is None:
            return self, []
        likeness = read_likeness(kubectl, self.like, self.like_labels)
        try:
            request = self.with_pod(likeness.dns)
        except ValidationError as error:
            raise InputError(f"--like: the pod's dnsConfig cannot be copied: {error.errors()[0]['msg']}") from None
        settings = replace(
            self.settings,
            nodes=self.settings.nodes or (likeness.node,),
            tolerations=(*likeness.tolerations, *self.settings.tolerations),
            borrowed_labels=likeness.labels,
        )
        return replace(request, settings=settings), likeness.notes

    def with_pod(self, changes: Mapping[str, object]) -> Request:
        pod = Pod.model_validate({**self.scenario.pod.model_dump(exclude_unset=True), **changes})
        return replace(self, scenario=self.scenario.model_copy(update={"pod": pod}))

    def runs(self, paths: Sequence[DnsPath]) -> list[tuple[DnsPath, RunSpec]]:
        def label(path: DnsPath) -> str:
            return path.name if self.label is None else self.label if len(paths) == 1 else f"{self.label}-{path.name}"

        labelled = {label(path): path for path in paths}
        return [(labelled[spec.variant], spec) for spec in self.scenario.run_specs(list(labelled))]

    def load(self, path: DnsPath, spec: RunSpec, given: str | None) -> Load:
        """`given` is the resolv.conf that kubelet gives such a pod, if that is known."""
        if path.cache_to and "system" in spec.pod.profiles:
            raise InputError(
                "the system profile reads only kubelet's resolv.conf, which cannot name each node's own cache; "
                f"choose another profile, or leave out the variant {path.name}"
            )
        # The load replaces a cache's stand-in. Naming one gives it the very search list that the other variants have.
        nameservers = (path.cache_to,) if path.cache_to and given else path.nameservers
        dns = pod_dns.load_dns(spec.pod, nameservers, given)
        spec = spec.model_copy(update={"pod": pod_dns.without_what_kubelet_did(spec.pod, dns, given)})
        return Load(spec, dns, asks_its_node=path.cache_to is not None)

    def cache_jobs(self, maker: JobMaker, path: DnsPath, nodes: Sequence[str], load: Load) -> list[Object]:
        if path.cache_to is None:
            return []
        arguments = [
            f"--cluster-dns={path.cache_to}",
            f"--cluster-domain={load.spec.pod.cluster_domain}",
            *(f"--upstream={address}" for address in self.cache_upstreams),
            *(["--allow-public"] if load.spec.load.allow_public else []),
            *([] if load.steered else [f"--lasts={load.outlasted_s:.0f}"]),
        ]
        return [
            cache_job(maker, number, node, arguments, notrack=path.notrack, lasts_s=load.lasts_s)
            for number, node in enumerate(nodes, 1)
        ]
