"""What an observer process is asked to watch."""

from __future__ import annotations

from typing import NamedTuple

ALL_INTERFACES = "any"
DEFAULT_CAP_BYTES = 64 << 20


class CapturePlan(NamedTuple):
    point: str
    role: str  # client, node, server or upstream
    node: str
    interfaces: list[str]  # empty for wherever this host's own queries leave
    order: int
    netns_descriptor: int | None
    servers: list[str]
    only_ttl: int | None
    only_names: list[str] | None
    cap_bytes: int
    ongoing: bool  # the traffic is not ours, and goes on after the capture ends


class CountersPlan(NamedTuple):
    node: str
    role: str  # client or dns for a node; pod for a namespace with no conntrack of interest
    netns_descriptor: int | None
