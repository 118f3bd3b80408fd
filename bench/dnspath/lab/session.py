"""One measurement in a lab that stands: the observers, the load, and the lab's own record."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dnspath.engine.launch import run_load
from dnspath.engine.plan import LoadPlan
from dnspath.lab.blueprint import CACHE
from dnspath.lab.site import Site
from dnspath.lab.timeline import Timeline
from dnspath.lab.topology import CLIENT_NODE, DNS_NODE, UPLINK, UPSTREAM
from dnspath.observe.launch import Observers
from dnspath.results.recorder import Recorder, now_us, read_load_facts

_SAMPLE_EVERY_S = 1.0
_LOOK_FOR_WINDOW_EVERY_S = 0.02


def run_session(site: Site, run_dir: Path, interrupted: Callable[[], bool]) -> None:
    blueprint, members = site.blueprint, site.fleet.members
    recorder = Recorder(run_dir, "lab")
    recorder.note({"servers": {name: member.server.identity() for name, member in members.items()}})
    plan = LoadPlan(
        spec=blueprint.spec.model_copy(update={"names": blueprint.records.names}),
        resolv_conf=blueprint.resolv_conf,
        run_dir=str(run_dir),
        pods=tuple(str(pod.path) for pod in site.pods),
    )
    timeline = Timeline(site)
    recorder.note(timeline.facts())
    drained = threading.Event()
    with Observers(run_dir) as observers, ThreadPoolExecutor() as beside:
        _observe(site, observers)
        observers.wait_ready()
        for member in members.values():  # CoreDNS checks for a loop only after it has begun to answer
            time.sleep(max(member.settled_s - time.monotonic(), 0))
            member.zero_counts()
        following = beside.submit(_follow_load, site, timeline, recorder, run_dir, drained)
        try:
            if interrupted():
                recorder.note({"stopped": "it was interrupted before the load began"})
            else:
                run_load(plan)
        finally:
            drained.set()
        following.result()
        timeline.halt()
    recorder.note(site.fleet.deaths())
    recorder.append("counters", site.fleet.sample_rows() + timeline.sample_rows())
    recorder.note(timeline.facts())
    recorder.note(_closing_facts(site))
    recorder.finish()


def _observe(site: Site, observers: Observers) -> None:
    load, topology = site.blueprint.spec.load, site.topology

    def capture(point: str, role: str, node: str, namespace: str, order: int, interfaces: list[str]) -> None:
        if load.capture:
            netns, cap_bytes = site.namespaces[namespace].path, load.capture_mb << 20
            observers.capture(
                point, role=role, node=node, netns=netns, order=order, interface=interfaces, cap_bytes=cap_bytes
            )

    clients = site.blueprint.client_interfaces
    capture("pods", "client", CLIENT_NODE, CLIENT_NODE, 0, clients)
    if clients != [UPLINK]:
        capture("client-uplink", "node", CLIENT_NODE, CLIENT_NODE, 1, [UPLINK])
    capture("dns-uplink", "node", DNS_NODE, DNS_NODE, 2, [UPLINK])
    for replica in topology.replicas:
        capture(replica, "server", DNS_NODE, replica, 3, [UPLINK])
    capture(UPSTREAM, "upstream", UPSTREAM, UPSTREAM, 4, [UPLINK])

    roles = {CLIENT_NODE: "client", DNS_NODE: "dns", **dict.fromkeys([*topology.replicas, UPSTREAM], "pod")}
    for namespace, role in roles.items():
        observers.counters(namespace, role=role, netns=site.namespaces[namespace].path)


def _follow_load(site: Site, timeline: Timeline, recorder: Recorder, run_dir: Path, drained: threading.Event) -> None:
    while not (window := read_load_facts(run_dir).get("window")):
        if drained.wait(_LOOK_FOR_WINDOW_EVERY_S):
            return
    timeline.play(window["start_us"], window["end_us"])
    warming = window["measure_from_us"] > window["start_us"]
    while True:
        recorder.append("counters", site.fleet.sample_rows() + timeline.sample_rows())
        if any((deaths := site.fleet.deaths()).values()):
            recorder.note(deaths)
        until_warm_s = (window["measure_from_us"] - now_us()) / 1e6
        warm_next = warming and until_warm_s <= _SAMPLE_EVERY_S
        if drained.wait(max(until_warm_s, 0) if warm_next else _SAMPLE_EVERY_S):
            return
        if warm_next:
            warming = False
            for member in site.fleet.members.values():
                member.end_warmup()


def _closing_facts(site: Site) -> dict[str, Any]:
    totals = {name: member.totals() for name, member in site.fleet.members.items()}
    notes = [
        f"{member.server} fell behind, and its socket dropped {totals[name]['dropped']:,} queries"
        for name, member in site.fleet.members.items()
        if totals[name].get("dropped") and not member.server.program.stand_in
    ]
    cache = site.fleet.members.get(CACHE)
    if cache and not cache.server.program.forwards_over_tcp and not cache.placed.plan.settings.config:
        notes.append(f"{cache.server} asks cluster DNS over UDP, where NodeLocal DNSCache uses TCP")
    if site.blueprint.client_interfaces == ["lo"] and site.blueprint.spec.load.capture:
        notes.append(
            "the pod is on the node's network, so its capture is the node's loopback: that misses queries to a "
            "nameserver elsewhere, and holds any between the node's own servers"
        )
    return {"servers": totals, "notes": notes, "problems": site.troubles()}
