"""Steering the load's pods, which wait at a gate until the observers are ready."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import NamedTuple

from dnspath.kube import trouble
from dnspath.kube.collect import fetch
from dnspath.kube.inpod import GO, LOAD_FACTS, RESULTS
from dnspath.kube.jobs import JobMaker
from dnspath.kube.kubectl import KubectlError, Object, Unreachable, in_parallel, patiently
from dnspath.kube.live import LiveRun
from dnspath.kube.load_jobs import GATE, KEEPER, LOCUST, Load, load_objects
from dnspath.results.layout import LOGS

_RUN_FOLDER = f"{RESULTS}/*"
_PROGRESS = re.compile(r"[\d,]+ lookups, [\w ,]+$")
_STOPPED_WITHIN_S = 10


class Sender(NamedTuple):
    """A pod that makes lookups."""

    name: str
    node: str
    addresses: list[str]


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
    def placement(self) -> tuple[str, ...]:
        return tuple(sorted(sender.node for sender in self.senders))

    @property
    def nodes(self) -> list[str]:
        return sorted(set(self.placement))

    @property
    def has_ended(self) -> bool:
        return self.leader.all_in(LOCUST, "terminated")

    @property
    def can_be_fetched(self) -> bool:
        """A pod that is being evicted, or whose node has gone, still says for a while that it runs."""
        return self.leader.all_in(KEEPER, "running") and not any(map(trouble.is_leaving, self.leader.pods))

    def links(self) -> dict[str, list[int]]:
        """For each sender, the index of its eth0 and that of the link's other end."""

        def read(sender: Sender) -> list[int]:
            script = "cat /sys/class/net/eth0/ifindex /sys/class/net/eth0/iflink || echo 0 0"
            return list(map(int, self._kubectl.execute(sender.name, GATE, "sh", "-c", script).split()[-2:]))

        return dict(zip((sender.name for sender in self.senders), in_parallel(read, self.senders), strict=True))

    def open_gates(self) -> None:
        def open_gate(pod: str) -> None:
            # The file appears after this command has returned, since the gate's end would cut the command off.
            script = f"(sleep 0.2; touch {GO}) >/dev/null 2>&1 &"
            try:
                self._kubectl.run("exec", pod, f"--container={GATE}", "--", "sh", "-c", script)
            except KubectlError as error:
                # An earlier attempt may have opened it, and the pod's status can be seconds late in saying so.
                if "running" in trouble.container_state(self._kubectl.get("pod", pod), GATE):
                    raise Unreachable(str(error)) from None

        pods = [pod["metadata"]["name"] for job in self._jobs for pod in job.pods]
        in_parallel(lambda pod: patiently(lambda: open_gate(pod)), pods)

    def trouble(self) -> str | None:
        return next(filter(None, (job.trouble() for job in reversed(self._jobs))), None)

    def facts(self) -> Object | None:
        """Its window among them. Waits up to two seconds for the load to say when it begins."""
        file = f"{_RUN_FOLDER}/{LOAD_FACTS}"
        script = f"for _ in $(seq 20); do grep -qs measure_from_us {file} && exec cat {file}; sleep 0.1; done"
        if not self.can_be_fetched:
            return None
        text = self._kubectl.execute(self.leader.pod_name, KEEPER, "sh", "-c", script)
        try:
            return dict(json.loads(text))
        except ValueError:  # nothing yet, or a stream that was cut short
            return None

    def progress(self) -> str:
        found = (_PROGRESS.search(line) for line in reversed(self.leader.log_lines(LOCUST)))
        return next((match[0] for match in found if match), "")

    def stop(self) -> None:
        """Ends the schedule. Lookups in flight still get a few seconds."""
        command = ("exec", self.leader.pod_name, f"--container={LOCUST}", "--", "sh", "-c", "kill -TERM 1")
        self._kubectl.run(*command, timeout_s=_STOPPED_WITHIN_S)

    def fetch(self, run_dir: Path) -> None:
        fetch(self._kubectl, self.leader.pod_name, KEEPER, f"cd {_RUN_FOLDER}/", run_dir)
        with contextlib.suppress(KubectlError, OSError):  # the results are worth having without it
            log = self._kubectl.run_patiently("logs", self.leader.pod_name, f"--container={LOCUST}")
            (run_dir / LOGS / "locust.log").write_text(log)
