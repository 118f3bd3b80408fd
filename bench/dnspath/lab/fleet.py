"""The lab's running servers, and what is recorded about them."""

from __future__ import annotations

import contextlib
import shutil
import signal
import threading
import time
from pathlib import Path
from typing import Any

from dnspath import linux
from dnspath.errors import HarnessError
from dnspath.lab.blueprint import Blueprint, PlacedServer
from dnspath.lab.etc import use_resolv_conf
from dnspath.lab.namespace import Namespace
from dnspath.results.recorder import now_us
from dnspath.servers.process import Server

_CUMULATIVE = ("queries", "hits", "misses", "dropped", "cpu_s")


class Member:
    """One server. Its counts run on across restarts, and leave out the start-up's probes."""

    def __init__(self, placed: PlacedServer, namespace: Namespace, blueprint: Blueprint, logs: Path) -> None:
        self.placed, self._namespace = placed, namespace
        folder = blueprint.folder / "servers" / placed.name
        folder.mkdir(parents=True)
        self._resolv_conf = folder / "resolv.conf"
        self._resolv_conf.write_text(blueprint.system_pod_resolv_conf(placed.node) if placed.plan.upstreams else "")
        self._program = placed.choice.set_up(placed.plan, folder)
        self.server = Server(placed.name, self._program, logs / f"{placed.name}.log", self._in_child)
        # In a lab that is wired to loop, exiting on finding that out is the symptom, not the harness's trouble.
        self.may_exit = blueprint.loops and placed.plan.loop_check and bool(placed.plan.upstreams)
        self.stopped_on_purpose = False
        # A pod on the node's network is captured on loopback, where the asking would count as its queries.
        self._may_ask = not (self._program.counts_by_dns and blueprint.client_interfaces == ["lo"])
        self.settled_s = 0.0
        self._frozen = False
        self._earlier: dict[str, float] = {}  # what to add to the running process's own counts
        self._counts: dict[str, float] = {}  # as last known, which for a dead or frozen server is before that
        self._at_warm: dict[str, float] = {}
        self._peak_rss_mb: float | None = None
        self._lock = threading.RLock()

    def _in_child(self) -> None:
        linux.unshare(linux.CLONE_NEWNS)
        use_resolv_conf(self._resolv_conf, required=False)

    def start(self) -> None:
        with self._namespace.entered():
            self.server.start()

    def wait_ready(self) -> None:
        try:
            with self._namespace.entered():
                self.server.wait_ready()
        except HarnessError:
            if self.server.running or not self.may_exit:
                raise
        self.settled_s = time.monotonic() + self._program.settles_s

    def keep_config(self) -> None:
        if not self._program.stand_in and self._program.config_path.stat().st_size:
            with contextlib.suppress(OSError):
                shutil.copy(self._program.config_path, self.server.log.with_suffix(".conf"))

    def kill(self) -> None:
        with self._lock:
            self.stopped_on_purpose = True
            self.sample()
            self.server.stop(signal.SIGKILL)
            self._earlier = dict(self._counts)

    def start_again(self) -> None:
        with self._lock:
            if not self.server.running:
                self.start()
                self.stopped_on_purpose = False
                self.wait_ready()

    def freeze(self, frozen: bool) -> None:
        if frozen:
            self.sample()
        self._frozen = frozen
        self.server.send_signal(signal.SIGSTOP if frozen else signal.SIGCONT)

    def sample(self) -> dict[str, float]:
        with self._lock, self._namespace.entered():
            sample = self.server.sample(ask=self._may_ask and not self._frozen)
            for count in sample.keys() & _CUMULATIVE:
                sample[count] = self._counts[count] = round(sample[count] + self._earlier.get(count, 0), 3)
            if "rss_mb" in sample:
                self._peak_rss_mb = max(sample["rss_mb"], self._peak_rss_mb or 0)
            return sample

    def zero_counts(self) -> None:
        self.sample()
        self._earlier = {count: self._earlier.get(count, 0) - value for count, value in self._counts.items()}
        self._counts = dict.fromkeys(self._counts, 0)

    def end_warmup(self) -> None:
        self.sample()
        self._at_warm = dict(self._counts)

    def totals(self) -> dict[str, Any]:
        """Of the measured time, like the lookups that they are divided by."""
        self.freeze(False)
        self.sample()
        totals: dict[str, Any] = {} if self._peak_rss_mb is None else {"peak_rss_mb": self._peak_rss_mb}
        for count in filter(self._counts.__contains__, _CUMULATIVE):
            total = self._counts[count] - self._at_warm.get(count, 0)
            totals[count] = round(total, 2) if count == "cpu_s" else round(total)
        return totals


class Fleet:
    def __init__(self, blueprint: Blueprint, namespaces: dict[str, Namespace], logs: Path) -> None:
        self.members = {
            placed.name: Member(placed, namespaces[placed.namespace], blueprint, logs) for placed in blueprint.servers
        }

    def start(self) -> None:
        """In two waves, since a server's loop check asks those behind it."""
        for roles in (("upstream", "forwarder"), ("cluster-dns", "cache")):
            wave = [member for member in self.members.values() if member.placed.plan.role in roles]
            for member in wave:
                member.start()
                member.keep_config()
            for member in wave:
                member.wait_ready()

    def sample_rows(self) -> list[dict[str, Any]]:
        rows = []
        for name, member in self.members.items():
            sample = member.sample()
            where = {"time_us": now_us(), "node": member.placed.node, "source": "server", "scope": name}
            rows += [{**where, "name": count, "value": value} for count, value in sample.items()]
        return rows

    def deaths(self) -> dict[str, list[str]]:
        """As the manifest's `problems` and `notes`."""
        facts: dict[str, list[str]] = {"problems": [], "notes": []}
        for member in self.members.values():
            if not member.server.running and not member.stopped_on_purpose:
                expected = member.may_exit and "Loop" in member.server.last_words()
                when = "found that it forwards to itself" if expected else "died during the run"
                facts["notes" if expected else "problems"].append(
                    f"{member.server} {when}: it {member.server.describe_end()}"
                )
        return facts
