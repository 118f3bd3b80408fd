"""One run in a cluster, from making its pods to a run folder that is ready to be sealed."""

from __future__ import annotations

import json
import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from dnspath.engine.guards import CONNTRACK_LIMIT_SHARE
from dnspath.errors import HarnessError
from dnspath.kube import join, metrics
from dnspath.kube.discovery import ClusterDns, DnsPod
from dnspath.kube.inpod import TABLE_FULL, ObserverTask
from dnspath.kube.interrupts import Interrupts
from dnspath.kube.jobs import JobMaker, program
from dnspath.kube.kubectl import Object
from dnspath.kube.live import Display, LiveRun
from dnspath.kube.load_jobs import GATE, KEEPER, Load
from dnspath.kube.load_pods import LoadPods
from dnspath.kube.node_jobs import observer_job
from dnspath.kube.node_pods import NodePods
from dnspath.kube.paths import DnsPath
from dnspath.kube.request import Request
from dnspath.results.folder import create_run
from dnspath.results.layout import MANIFEST
from dnspath.results.recorder import Recorder, read_load_facts
from dnspath.results.stored import StoredRun

_WATCH_EVERY_S = 1.5
_MOST_NAME_CHARACTERS = 50_000  # they travel in one argument of a command
_NOT_ASKED_FOR = "no node observer was asked for; leave out --no-observe"
_WRITER = "runner"  # sorts after the other writers, so that its facts replace theirs


class CacheRefused(HarnessError):
    """The cache could not be launched, so this variant cannot be run. Others still can."""


@dataclass(frozen=True)
class CoolDown:
    """What the run before left in the nodes' tables, and how long to wait for that, by time.monotonic."""

    addresses: list[str] = field(default_factory=list)
    until_s: float = 0
    at_most_until_s: float = 0


@dataclass(frozen=True)
class Surroundings:
    """What all the runs of a test share."""

    request: Request
    dns: ClusterDns
    resolv_conf: str  # as kubelet gives it
    cluster: Object  # facts for the manifest
    interrupts: Interrupts
    display: Display


class OneRun:
    def __init__(self, around: Surroundings, live: LiveRun, maker: JobMaker, path: DnsPath, load: Load) -> None:
        self._around, self._live, self._maker, self._path = around, live, maker, path
        self._load, self._display = replace(load, steered=True), around.display
        self._told_us: dict[str, int] = {}
        self._stopped_for: str | None = None
        self.failure: str | None = None  # the harness's own, after which the run has only what was recorded by then
        self.ended_s = 0.0

    def prepare(self, cool_down: CoolDown) -> None:
        """Starts every pod, and holds the load back."""
        request, timeout_s = self._around.request, self._maker.settings.start_timeout_s
        self._load = replace(self._load, hold_s=2 * timeout_s + _seconds_until(cool_down.at_most_until_s))
        self._display.status("starting the load's pods")
        self.pods = LoadPods(self._live, self._maker, self._load)
        nodes = self.pods.nodes
        caches = request.cache_jobs(self._maker, self._path, nodes, self._load)
        self._caches = NodePods(self._live, "cache", dict(zip(nodes, caches, strict=False)))
        self.observers = NodePods(self._live, "observer", self._observer_jobs(cool_down) if request.observe else {})
        self._display.status("starting the pods on the nodes")
        self._caches.wait_ready(timeout_s)
        for node, why in self._caches.missing.items():
            raise CacheRefused(f"no cache could be launched on {node}: {why}")
        if cool_down.addresses:
            self._display.status("cooling down, until the last run's conntrack entries have expired")
        self.observers.wait_ready(timeout_s + _seconds_until(cool_down.at_most_until_s))
        time.sleep(_seconds_until(cool_down.until_s))
        if too_full := self._table_too_full():
            raise HarnessError(f"no load was sent, since {too_full}")

    def measure(self, folder: Path) -> Path:
        """A first interrupt after the load has begun stops it, and what was measured still comes home."""
        before = self._read_metrics(GATE)
        self.pods.open_gates()
        self._display.status("starting Locust")
        self._await_start()
        with self._around.interrupts.put_off(1):
            self._watch()
            self.ended_s = time.monotonic()
            self._display.status("fetching the results")
            after = self._read_metrics(KEEPER)
            run_dir = self._fetch(folder)
            recorder = Recorder(run_dir, _WRITER)
            for role, servers in self._servers().items():
                metrics.record_metrics(recorder, role, {server: before[server] for server in servers}, after)
            self._record(StoredRun(run_dir), recorder)
            recorder.finish()
        return run_dir

    def _observer_jobs(self, cool_down: CoolDown) -> dict[str, Object]:
        spec, links = self._load.spec, self.pods.links()
        names = [name.name for name in spec.names]
        # With no warm-up every packet counts. With one, the captures must be told of its end before it comes.
        known = {"window": {"measure_from_us": 0}, "resolv_conf": self._expected_resolv_conf()}
        jobs: dict[str, Object] = {}
        for node in dict.fromkeys([*self.pods.nodes, *(replica.node for replica in self._around.dns.replicas)]):
            senders = [sender for sender in self.pods.senders if sender.node == node]
            task = ObserverTask(
                node=node,
                load_addresses=[address for sender in senders for address in sender.addresses],
                load_links=[links[sender.name] for sender in senders],
                capture=spec.load.capture,
                cap_bytes=spec.load.capture_mb << 20,
                names=names if sum(len(name) + 4 for name in names) < _MOST_NAME_CHARACTERS else None,
                full_share=CONNTRACK_LIMIT_SHARE,
                load_facts={} if spec.load.warmup_s else known,
                earlier_addresses=cool_down.addresses,
                cool_down_s=round(_seconds_until(cool_down.until_s), 1),
                longest_cool_down_s=round(_seconds_until(cool_down.at_most_until_s), 1),
            )
            command = program("observer", json.dumps(task._asdict()))
            jobs[node] = observer_job(
                self._maker, len(jobs) + 1, node, command, capture=task.capture, lasts_s=self._load.lasts_s
            )
        return jobs

    def _expected_resolv_conf(self) -> str:
        """Its options at least, from which a capture tells a late reply from a timely one."""
        options = self._load.dns.get("dnsConfig", {}).get("options", [])
        return f"{self._around.resolv_conf}\noptions {' '.join(':'.join(option.values()) for option in options)}\n"

    def _await_start(self) -> None:
        deadline_s = time.monotonic() + self._maker.settings.start_timeout_s + _WATCH_EVERY_S * 10
        while not (facts := self.pods.facts_once_started()):
            self._live.refresh()
            if why := self.pods.trouble():
                raise HarnessError(why)
            if time.monotonic() > deadline_s or self.pods.has_ended:
                raise HarnessError(
                    "Locust did not begin; if a network policy limits the workers' egress, "
                    "it must let them reach the pods labelled dnspath/role=load on TCP port 5557"
                )
            time.sleep(0.2)
        if self._load.spec.load.warmup_s:
            self._told_us = self.observers.tell(facts)

    def _watch(self) -> None:
        began_s, total_s = time.monotonic(), self._load.sending_s
        while True:
            elapsed_s = time.monotonic() - began_s
            doing = "stopping" if self._stopped_for else f"{min(elapsed_s, total_s):.0f} of {total_s:g} s"
            self._display.status(f"{doing}  {self.pods.progress()}")
            time.sleep(_WATCH_EVERY_S)
            self._live.refresh()
            self.observers.check()
            self._caches.check()
            lost_caches = (f"the cache on {node} was lost: {why}" for node, why in self._caches.missing.items())
            self.failure = self.failure or self.pods.trouble() or next(lost_caches, None)
            if self.pods.has_ended or self.pods.leader.trouble():
                return
            interrupted = "it was interrupted" if self._around.interrupts.count else None
            lost = self.failure and "one of its pods was lost"
            if not self._stopped_for and (why := interrupted or self._table_too_full() or lost):
                self._stopped_for = why
                if interrupted:
                    self._display.say("Stopping the load and fetching what it measured. Ctrl-C again skips that.")
                self.pods.stop()

    def _table_too_full(self) -> str | None:
        nodes = self.observers.nodes_that_said(TABLE_FULL) if self._load.spec.load.stop_on_conntrack else []
        why = f"the conntrack table of {', '.join(nodes)} passed {CONNTRACK_LIMIT_SHARE:.0%}"
        return f"{why}; --no-stop-on-conntrack goes on regardless" if nodes else None

    def _servers(self) -> dict[str, list[DnsPod]]:
        dns, nodes = self._around.dns, self.pods.nodes
        return {"cluster-dns": list(dns.replicas), "cache": [cache for cache in dns.node_caches if cache.node in nodes]}

    def _read_metrics(self, container: str) -> dict[DnsPod, metrics.Page | None]:
        leader, servers = self.pods.leader, [server for each in self._servers().values() for server in each]
        if not leader.pods:
            return {}
        return metrics.read_pages(leader.kubectl, leader.pod_name, container, servers, self._around.dns.namespace)

    def _fetch(self, folder: Path) -> Path:
        if not self.pods.leader.all_in(KEEPER, "running"):
            raise HarnessError(self.failure or "the load's pod ended before its results could be fetched")
        run_dir = create_run(folder, self._load.spec.model_dump(mode="json"), place="cluster")
        try:
            (run_dir / MANIFEST).unlink()  # the pod's own describes the node, where this one describes this machine
            self.pods.fetch(run_dir)
        except BaseException:
            shutil.rmtree(run_dir)
            raise
        self.observers.tell(read_load_facts(run_dir))
        self.observers.finish(run_dir)
        self._caches.finish(run_dir)
        return run_dir

    def _record(self, run: StoredRun, recorder: Recorder) -> None:
        around, nodes = self._around, self.pods.nodes
        missing = self.observers.missing if around.request.observe else dict.fromkeys(nodes, _NOT_ASKED_FOR)
        join.note_coverage(run, recorder, nodes, missing, self._capture_fault(run))
        join.note_cluster(run, recorder, nodes, {**around.cluster, "path": self._path.description})
        if around.dns.unreadable:
            recorder.note({"not_measured": {"cluster_dns": around.dns.unreadable}})
        if self._stopped_for and "stopped" in run.manifest:
            recorder.note({"stopped": self._stopped_for})
        if self.failure:
            recorder.note({"problems": [self.failure]})
        elif self._caches.missing:
            recorder.note({"not_measured": {"cache_metrics": next(iter(self._caches.missing.values()))}})

    def _capture_fault(self, run: StoredRun) -> str | None:
        load, from_us = self._load.spec.load, run.manifest["window"]["measure_from_us"]
        if not load.capture:
            return "it was turned off; leave out --no-capture"
        if load.warmup_s and any(self._told_us.get(node, from_us) >= from_us - 100_000 for node in self.pods.nodes):
            return "the warm-up was over before the observers could be told of it; give a longer one, or none"
        if load.warmup_s and join.clock_offsets_s(run):
            return "the nodes' clocks disagree on when the warm-up ended; synchronise them, or give no warm-up"
        return None


def _seconds_until(moment_s: float) -> float:
    return max(0, moment_s - time.monotonic())
