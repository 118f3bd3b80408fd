"""What kube-proxy, the network plugin and NodeLocal DNSCache install on a node."""

from __future__ import annotations

from collections.abc import Sequence

from dnspath.lab import nft
from dnspath.lab.blueprint import Blueprint
from dnspath.lab.nft import Firewall, Rule
from dnspath.lab.topology import CLIENT_NODE, DNS_NODE, towards
from dnspath.scenario.cluster import Masquerade

_SERVICE = "service"
_FIRST_MASQUERADE_PORT = 1024
_TRANSPORTS = (nft.UDP, nft.TCP)


def set_endpoints(firewall: Firewall, endpoints: Sequence[str]) -> None:
    """The new rules go above any old ones and leave them no packet, so the Service is never without an endpoint."""
    *others, last = endpoints
    chances = [nft.one_in(len(endpoints) - index) + nft.dnat(address) for index, address in enumerate(others)]
    firewall.add_rules(_SERVICE, *chances, nft.dnat(last), first=True)


def install_node_rules(firewall: Firewall, node: str, blueprint: Blueprint) -> None:
    topology, cluster = blueprint.topology, blueprint.cluster
    firewall.add_chain(_SERVICE)
    set_endpoints(firewall, list(topology.replicas.values()))
    to_service = [nft.destination(topology.addresses.service) + nft.port(t) + nft.jump(_SERVICE) for t in _TRANSPORTS]
    for hook in ("prerouting", "output"):
        firewall.add_chain(f"nat-{hook}", *to_service, hook=hook, priority=nft.DESTINATION_NAT)
        firewall.add_chain(f"raw-{hook}", *_notrack(node, hook, blueprint), hook=hook, priority=nft.RAW)

    source_nat = _masquerade(cluster.masquerade, node, blueprint) if cluster.masquerade else []
    if node == DNS_NODE:  # a replica that asks the Service may be sent to itself
        source_nat += [nft.source(a) + nft.destination(a) + nft.masquerade() for a in topology.replicas.values()]
    firewall.add_chain("nat-postrouting", *source_nat, hook="postrouting", priority=nft.SOURCE_NAT)
    if cluster.udp_timeout_s:
        firewall.namespace.set_sysctls({"netfilter/nf_conntrack_udp_timeout": int(cluster.udp_timeout_s)})


def _notrack(node: str, hook: str, blueprint: Blueprint) -> list[Rule]:
    matches = []
    if hook == "output" and not blueprint.spec.pod.host_network:
        matches.append(nft.leaving("lo"))  # the harness's own sampling must not count among the node's entries
    cache = blueprint.cluster.cache
    if node == CLIENT_NODE and cache and cache.notrack:
        matches += [nft.destination(blueprint.cache_address) + nft.port(t) for t in _TRANSPORTS]
        if hook == "output":
            matches += [nft.source(blueprint.cache_address) + nft.port(t, reply=True) for t in _TRANSPORTS]
    return [match + nft.NOTRACK for match in matches]


def _masquerade(settings: Masquerade, node: str, blueprint: Blueprint) -> list[Rule]:
    addresses = blueprint.topology.addresses
    match = nft.source(addresses.pod_networks[node]) + nft.leaving(towards("*"), negate=True)
    for network in settings.excepted:
        match += nft.destination(network, negate=True)
    matches = [match]
    if settings.to == "upstream":
        matches = [match + nft.destination(address) for address in (addresses.upstream, addresses.moved_upstream)]
    if settings.ports is None:
        return [match + nft.masquerade(random_fully=settings.random_fully) for match in matches]
    ports = range(_FIRST_MASQUERADE_PORT, _FIRST_MASQUERADE_PORT + settings.ports)
    action = nft.masquerade(random_fully=settings.random_fully, ports=ports)
    return [match + nft.protocol(transport) + action for match in matches for transport in _TRANSPORTS]
