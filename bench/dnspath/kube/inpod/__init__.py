"""The programs that run in the pods beside the load, and the words and files by which `kube run` steers them."""

from __future__ import annotations

from typing import Any, NamedTuple

RESULTS = "/results"
GO = f"{RESULTS}/.go"  # once this exists, a held load starts
STOP = f"{RESULTS}/.stop"  # once this exists, an observer or a cache finishes its files...
DONE = f"{RESULTS}/.done"  # ...and then makes this

LOAD_FACTS = "parts/facts.load.json"  # in a run folder; the captures learn the load's window from it

# Whole lines of a pod's log.
READY = "dnspath: ready"
TABLE_FULL = "dnspath: the conntrack table is too full"


class ObserverTask(NamedTuple):
    node: str
    load_addresses: list[str]  # of the load's pods on this node; none on a node that has only DNS pods
    load_links: list[list[int]]  # each one's eth0: its own index, and its peer's on the node
    capture: bool
    cap_bytes: int
    names: list[str] | None  # the node's capture keeps only queries for these
    full_share: float  # of the conntrack table, past which it says so
    load_facts: dict[str, Any]  # what is known of the load before it starts
    earlier_addresses: list[str]  # of the pods of the run before
    cool_down_s: float  # the least and the most that it waits for their entries to expire
    longest_cool_down_s: float
