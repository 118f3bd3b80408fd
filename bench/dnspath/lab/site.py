"""A lab that stands: its network, its nodes' rules and its servers."""

from __future__ import annotations

from pathlib import Path

from dnspath.lab import nft
from dnspath.lab.blueprint import Blueprint
from dnspath.lab.fleet import Fleet
from dnspath.lab.holder import Holder, Orders
from dnspath.lab.namespace import Namespace
from dnspath.lab.network import build_network
from dnspath.lab.nft import Firewall
from dnspath.lab.rules import install_node_rules
from dnspath.lab.topology import CLIENT_NODE, NODES


class Site:
    def __init__(self, blueprint: Blueprint, logs: Path) -> None:
        self.blueprint, self.topology = blueprint, blueprint.topology
        self.namespaces = build_network(self.topology, blueprint.folder / "netns")
        self.firewalls = {name: Firewall(space, ipv6=self.topology.ipv6) for name, space in self.namespaces.items()}
        self.holders: list[Holder] = []
        for node in NODES:
            install_node_rules(self.firewalls[node], node, blueprint)
        if blueprint.cluster.delay_aaaa_s:
            self._delay_aaaa(blueprint.cluster.delay_aaaa_s)
        self.announce_upstream(self.topology.addresses.upstream)
        self.fleet = Fleet(blueprint, self.namespaces, logs)
        self.fleet.start()

    @property
    def pods(self) -> list[Namespace]:
        names = [CLIENT_NODE] if self.blueprint.spec.pod.host_network else self.topology.pods
        return [self.namespaces[name] for name in names]

    def announce_upstream(self, address: str) -> None:
        """Rewrites the nodes' own resolv.conf, as DHCP would."""
        path = self.blueprint.network_resolv_conf
        path.parent.mkdir(exist_ok=True)
        unfinished = self.blueprint.folder / "resolv.conf.new"
        unfinished.write_text(self.blueprint.node_file(address))
        unfinished.replace(path)

    def hold(self, namespace: str, chain: str, hold_s: float, *, only_aaaa: bool = False, lose: float = 0) -> Holder:
        """Ends a chain with a queue, and starts the process that serves it."""
        orders = Orders(len(self.holders) + 1, hold_s, only_aaaa, lose, self.blueprint.spec.seed)
        with self.namespaces[namespace].entered():
            self.holders.append(Holder(orders))
        self.firewalls[namespace].add_queue(chain, orders.queue)
        return self.holders[-1]

    def troubles(self) -> list[str]:
        return [trouble for holder in self.holders if (trouble := holder.trouble())]

    def _delay_aaaa(self, hold_s: float) -> None:
        """Before conntrack sees the query, so that the A query's entry is confirmed by then."""
        firewall, hook = self.firewalls[CLIENT_NODE], "output" if self.blueprint.spec.pod.host_network else "prerouting"
        firewall.add_chain("aaaa")
        self.hold(CLIENT_NODE, "aaaa", hold_s, only_aaaa=True)
        firewall.add_chain("delay-aaaa", nft.port(nft.UDP) + nft.jump("aaaa"), hook=hook, priority=nft.RAW + 1)
