"""Where a fault meets packets, and the switch that lets them in."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnspath.lab import nft
from dnspath.lab.nft import Firewall, Rule
from dnspath.lab.topology import CLIENT_NODE, DNS_NODE, NETWORK, UPSTREAM, VXLAN_PORT, Topology, towards
from dnspath.scenario.faults import HopFault


class Spot(NamedTuple):
    namespace: str
    hook: str
    match: Rule
    priority: int = nft.FILTER


class Gate:
    """Leads one namespace's spots to a chain while it is open. The chain outlasts that, and so does its count."""

    def __init__(self, firewall: Firewall, chain: str, spots: Sequence[Spot], *rules: Rule) -> None:
        self.firewall, self.chain = firewall, chain
        firewall.add_chain(chain, *rules)
        self._entrances: dict[str, list[Rule]] = {}
        for spot in spots:
            entrance = f"{chain}.{spot.hook}"
            if entrance not in self._entrances:
                firewall.add_chain(entrance, hook=spot.hook, priority=spot.priority)
            self._entrances.setdefault(entrance, []).append(spot.match + nft.jump(chain))

    def open(self) -> None:
        for entrance, rules in self._entrances.items():
            self.firewall.add_rules(entrance, *rules)

    def close(self) -> None:
        for entrance in self._entrances:  # emptied and not removed: removing a hook drops what its queues hold
            self.firewall.empty(entrance)

    def counted(self) -> int:
        return self.firewall.counted(self.chain)


def spots_of(fault: HopFault, topology: Topology, *, vxlan: bool) -> Iterator[Spot]:
    """Only DNS packets: ICMP and the like are left alone, so that each UDP drop is one unanswered query."""
    transports = {"udp": [nft.UDP], "tcp": [nft.TCP], "both": [nft.UDP, nft.TCP]}[fault.protocol]
    for reply in {"out": [False], "back": [True], "both": [False, True]}[fault.direction]:
        for transport in transports:
            forms = [nft.port(transport, reply=reply)]
            if vxlan and fault.at == "link":
                inside = nft.tunnelled_dns(transport, ipv6=topology.ipv6, reply=reply)
                forms.append(nft.port(nft.UDP, VXLAN_PORT) + inside)
            for spot in _hop(fault.at, reply, topology):
                yield from (spot._replace(match=spot.match + dns) for dns in forms)


def _hop(hop: str, reply: bool, topology: Topology) -> list[Spot]:
    pods = towards("*")
    towards_server = nft.entering if reply else nft.leaving  # names the interface on the server's side
    if hop == "node":
        if reply:
            return [Spot(CLIENT_NODE, "postrouting", nft.leaving(pods))]
        return [Spot(CLIENT_NODE, "prerouting", nft.entering(pods), nft.RAW - 1)]
    if hop == "link":  # whatever lies beyond it, or a cache's queries to the upstream would be spared
        return [Spot(NETWORK, "forward", (nft.leaving if reply else nft.entering)(towards(CLIENT_NODE)))]
    if hop == "dns-node":
        return [Spot(DNS_NODE, "forward", towards_server(pods))]
    if hop == "server":
        hook, interface = ("output", nft.leaving) if reply else ("input", nft.entering)
        return [Spot(replica, hook, interface("eth*")) for replica in topology.replicas]
    return [Spot(NETWORK, "forward", towards_server(towards(UPSTREAM)))]
