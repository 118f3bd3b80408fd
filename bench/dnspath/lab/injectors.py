"""Making each kind of fault happen."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dnspath.lab import conntrack, nft
from dnspath.lab.gates import Gate, Spot, spots_of
from dnspath.lab.nft import Rule
from dnspath.lab.rules import set_endpoints
from dnspath.lab.site import Site
from dnspath.lab.topology import CLIENT_NODE, DNS_NODE, NETWORK, NODES, UPSTREAM, towards
from dnspath.scenario import faults

Action = Callable[[], object]

_DEAD_REPLICA_MARK = 0x5302
_LIMIT_BURST_S = 0.1
_TO_UPSTREAM = nft.leaving(towards(UPSTREAM))


@dataclass
class Injector:
    """What one fault does, and when. Everything that can fail or take long is prepared before the load starts."""

    name: str
    fault: faults.Fault
    site: Site
    on_start: list[Action] = field(default_factory=list)
    on_end: list[Action] = field(default_factory=list)
    later: list[tuple[float, Action]] = field(default_factory=list)  # seconds after the start
    meanwhile: Action | None = None  # again and again until the end
    _drop_counts: list[Callable[[], int]] = field(default_factory=list)

    def dropped(self) -> int | None:
        """None for a fault that drops nothing by its own hand."""
        return sum(count() for count in self._drop_counts) if self._drop_counts else None

    def gates(self, spots: Iterable[Spot], rules: Callable[[str], list[Rule]]) -> dict[str, Gate]:
        """`rules` gives a namespace's chain."""
        spots = list(spots)
        gates = {}
        for namespace in dict.fromkeys(spot.namespace for spot in spots):
            own = [spot for spot in spots if spot.namespace == namespace]
            gate = gates[namespace] = Gate(self.site.firewalls[namespace], f"fault.{self.name}", own, *rules(namespace))
            self.on_start.append(gate.open)
            self.on_end.append(gate.close)
        return gates

    def drop(self, spots: Iterable[Spot], matches: Callable[[str], list[Rule]] = lambda _: [[]]) -> None:
        gates = self.gates(spots, lambda namespace: [match + nft.COUNT_AND_DROP for match in matches(namespace)])
        self._drop_counts += [gate.counted for gate in gates.values()]

    def hold(self, spots: Iterable[Spot], hold_s: float, lose: float = 0) -> None:
        for namespace, gate in self.gates(spots, lambda _: []).items():
            holder = self.site.hold(namespace, gate.chain, hold_s, lose=lose)
            if lose:
                self._drop_counts.append(holder.dropped)


def prepare(name: str, fault: faults.Fault, site: Site) -> Injector:
    injector = Injector(name, fault, site)
    topology, addresses, vxlan = site.topology, site.topology.addresses, site.blueprint.cluster.vxlan
    match fault:
        case faults.Loss():

            def share(namespace: str) -> list[Rule]:
                seed = zlib.crc32(f"{site.blueprint.spec.seed} {name} {namespace}".encode())
                return [nft.seeded_share(fault.share, fault.burst, seed)]

            injector.drop(spots_of(fault, topology, vxlan=vxlan), share)
        case faults.Delay():
            injector.hold(spots_of(fault, topology, vxlan=vxlan), fault.by_s)
        case faults.Race():
            # The last stops before an entry is confirmed: after source NAT, and at a tracked cache on the node.
            racing = nft.port(nft.UDP) + nft.unconfirmed() + nft.mark_with_socket(ipv6=topology.ipv6)
            stops = [Spot(CLIENT_NODE, hook, racing, nft.AFTER_NAT) for hook in ("postrouting", "input")]
            injector.hold(stops, fault.hold_s, fault.lose)
        case faults.UpstreamLimit():
            too_fast = nft.faster_than(fault.rate, max(5, round(fault.rate * _LIMIT_BURST_S)))
            per_node = [nft.entering(towards(node)) + too_fast for node in NODES]
            injector.drop([Spot(NETWORK, "forward", _TO_UPSTREAM)], lambda _: per_node)
        case faults.UpstreamSubnetOnly():
            injector.drop([Spot(UPSTREAM, "input", nft.source(addresses.subnet, negate=True))])
        case faults.UpstreamMoves():
            injector.drop([Spot(NETWORK, "forward", nft.destination(addresses.upstream))])
            injector.on_start.append(lambda: site.announce_upstream(addresses.moved_upstream))
            injector.on_end.append(lambda: site.announce_upstream(addresses.upstream))
        case faults.SmallConntrack():
            new_flows = [
                Spot(CLIENT_NODE, hook, nft.unconfirmed(), nft.BEFORE_NAT) for hook in ("prerouting", "output")
            ]
            injector.drop(new_flows, lambda _: [nft.more_flows_than(fault.entries)])
        case faults.FullConntrack():
            _fill_table(injector)
        case faults.ReplicaDies():
            _kill_replica(injector, fault)
        case faults.Restart():
            injector.on_start.append(site.fleet.members[fault.server].kill)
            injector.on_end.append(site.fleet.members[fault.server].start_again)
        case faults.Freeze():
            injector.on_start.append(lambda: site.fleet.members[fault.server].freeze(True))
            injector.on_end.append(lambda: site.fleet.members[fault.server].freeze(False))
    return injector


def _fill_table(injector: Injector) -> None:
    node, filler = injector.site.namespaces[CLIENT_NODE], conntrack.Filler()

    def fill() -> None:
        with node.entered():
            filler.top_up()

    def empty() -> None:
        with node.entered():
            conntrack.flush(conntrack.FILLER_MARK)

    injector.on_start.append(fill)
    injector.meanwhile = fill
    injector.on_end.append(empty)


def _kill_replica(injector: Injector, fault: faults.ReplicaDies) -> None:
    site = injector.site
    (name, address), *living = site.topology.replicas.items()
    # Silence, as when its machine fails: a pod that only lost its process would answer with ICMP.
    injector.drop(Spot(DNS_NODE, "forward", nft.destination(address) + nft.port(t)) for t in (nft.UDP, nft.TCP))
    injector.on_start.append(site.fleet.members[name].kill)
    if fault.flush:
        marking = nft.destination(address) + nft.port(nft.UDP) + nft.mark_flow(_DEAD_REPLICA_MARK)
        site.firewalls[CLIENT_NODE].add_chain(f"mark.{injector.name}", marking, hook="postrouting")

    def notice() -> None:
        for node in NODES:
            set_endpoints(site.firewalls[node], [address for _, address in living])
        if fault.flush:
            with site.namespaces[CLIENT_NODE].entered():
                conntrack.flush(_DEAD_REPLICA_MARK)

    injector.later.append((fault.noticed_after_s, notice))
