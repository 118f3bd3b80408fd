"""Steering the load's pods, which wait at a gate until the observers are ready."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from dnspath.kube.collect import fetch
from dnspath.kube.inpod import GO, LOAD_FACTS, RESULTS
from dnspath.kube.jobs import JobMaker
from dnspath.kube.kubectl import KubectlError, Object
from dnspath.kube.live import LiveRun
from dnspath.kube.load_jobs import GATE, KEEPER, LOCUST, Load, load_objects
from dnspath.results.layout import LOGS

Item = TypeVar("Item")
Result = TypeVar("Result")

_RUN_FOLDER = f"{RESULTS}/*"
_PROGRESS = re.compile(r"[\d,]+ lookups, [\w ,]+$")


class Sender(NamedTuple):
    """A pod that makes lookups."""

    name: str
    node: str
    addresses: list[str]


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    pool = ThreadPoolExecutor(8)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # after an interrupt, deleting the pods ends what is under way


class LoadPods:
    def __init__(self, live: LiveRun, maker: JobMaker, load: Load) -> None:
        """Returns when all are at the gate."""
        objects = load_objects(maker, load)
        leading, *working = (each for each in objects if each["kind"] == "Job")
        self.leader = live.create_job(leading, [each for each in objects if each["kind"] != "Job"])
        self._jobs = [self.leader, *map(live.create_job, working)]
        self._kubectl = self.leader.kubectl
        live.wait(
            self._jobs,
            lambda job: job.all_in(GATE, "running") and all(pod["status"].get("podIPs") for pod in job.pods),
            maker.settings.start_timeout_s,
        )
        self.senders = [
            Sender(pod["metadata"]["name"], pod["spec"]["nodeName"], [each["ip"] for each in pod["status"]["podIPs"]])
            for pod in self._jobs[-1].pods
        ]

    @property
    def nodes(self) -> list[str]:
        return sorted({sender.node for sender in self.senders})

    @property
    def has_ended(self) -> bool:
        return self.leader.all_in(LOCUST, "terminated")

    def links(self) -> dict[str, list[int]]:
        """For each sender, the index of its eth0 and that of the link's other end."""

        def read(sender: Sender) -> list[int]:
            script = "cat /sys/class/net/eth0/ifindex /sys/class/net/eth0/iflink || echo 0 0"
            return list(map(int, self._kubectl.execute(sender.name, GATE, "sh", "-c", script).split()[-2:]))

        return dict(zip((sender.name for sender in self.senders), in_parallel(read, self.senders), strict=True))

    def open_gates(self) -> None:
        def open_gate(pod: Object) -> None:
            # The file appears after this command has returned, since the gate's end would cut the command off.
            script = f"(sleep 0.2; touch {GO}) >/dev/null 2>&1 &"
            self._kubectl.execute(pod["metadata"]["name"], GATE, "sh", "-c", script)

        in_parallel(open_gate, [pod for job in self._jobs for pod in job.pods])

    def trouble(self) -> str | None:
        return next(filter(None, (job.trouble() for job in reversed(self._jobs))), None)

    def facts_once_started(self) -> Object | None:
        """Waits up to two seconds for the load to say when it begins."""
        file = f"{_RUN_FOLDER}/{LOAD_FACTS}"
        script = f"for _ in $(seq 20); do grep -qs measure_from_us {file} && exec cat {file}; sleep 0.1; done"
        if not self.leader.all_in(KEEPER, "running"):
            return None
        text = self._kubectl.execute(self.leader.pod_name, KEEPER, "sh", "-c", script)
        return dict(json.loads(text)) if text else None

    def progress(self) -> str:
        found = (_PROGRESS.search(line) for line in reversed(self.leader.log_lines(LOCUST)))
        return next((match[0] for match in found if match), "")

    def stop(self) -> None:
        """Ends the schedule. Lookups in flight still get a few seconds."""
        with contextlib.suppress(KubectlError):  # it may have ended just now
            self._kubectl.execute(self.leader.pod_name, LOCUST, "sh", "-c", "kill -TERM 1")

    def fetch(self, run_dir: Path) -> None:
        fetch(self._kubectl, self.leader.pod_name, KEEPER, f"cd {_RUN_FOLDER}/", run_dir)
        log = self._kubectl.run_patiently("logs", self.leader.pod_name, f"--container={LOCUST}")
        (run_dir / LOGS / "locust.log").write_text(log)
