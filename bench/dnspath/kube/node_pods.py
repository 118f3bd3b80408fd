"""Steering the pods on the nodes' own network: observers and launched caches."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from dnspath.kube.collect import fetch
from dnspath.kube.inpod import DONE, LOAD_FACTS, READY, RESULTS, STOP
from dnspath.kube.kubectl import Forbidden, KubectlError, NotFound, Object, in_parallel
from dnspath.kube.live import Job, LiveRun

_FINISH = f"touch {STOP} && timeout 120 sh -c 'until [ -e {DONE} ]; do sleep 0.1; done' && cd {RESULTS}"


def going_on_without(nodes: Iterable[str], why: str) -> str:
    return f"Going on without an observer on {', '.join(nodes)}, so nothing guards conntrack there: {why}."


class NodePods:
    """One pod on each of some nodes. Those that would not start, or were lost since, are in `missing`, with why."""

    def __init__(self, live: LiveRun, container: str, manifests: Mapping[str, Object]) -> None:
        self._live, self._container = live, container
        self.jobs: dict[str, Job] = {}
        self.missing: dict[str, str] = {}
        for node, manifest in manifests.items():
            try:
                self.jobs[node] = live.create_job(manifest)
            except (Forbidden, NotFound) as error:
                self.missing[node] = str(error)

    def wait_ready(self, timeout_s: float) -> None:
        failed = self._live.settle(self.jobs.values(), lambda job: READY in job.log_lines(self._container), timeout_s)
        for node, job in list(self.jobs.items()):
            if job in failed:
                self._lose(node, failed[job])

    def check(self) -> dict[str, str]:
        """Returns why, for those that have just been lost."""
        lost = {node: why for node, job in self.jobs.items() if (why := job.trouble())}
        for node, why in lost.items():
            self._lose(node, why)
        return lost

    def nodes_that_said(self, line: str) -> list[str]:
        return [node for node, job in self.jobs.items() if line in job.log_lines(self._container)]

    def tell(self, load_facts: Object, *, stop: bool = False) -> dict[str, int]:
        """Returns when each heard, by its own clock."""
        file = f"{RESULTS}/{LOAD_FACTS}"
        script = f"cat >{RESULTS}/.told && mv {RESULTS}/.told {file}{f' && touch {STOP}' * stop} && date +%s%6N"
        told = json.dumps({key: load_facts[key] for key in ("window", "resolv_conf") if key in load_facts})

        def tell_one(node: str) -> tuple[str, int] | None:
            job = self.jobs[node]
            try:
                return node, int(job.kubectl.execute(job.pod_name, self._container, "sh", "-c", script, send=told))
            except (KubectlError, ValueError):
                return None

        return dict(filter(None, in_parallel(tell_one, self.jobs)))

    def finish(self, run_dir: Path) -> None:
        """Stops them all together, and adds their files to the run's."""

        def finish_one(node: str) -> None:
            job = self.jobs[node]
            try:
                fetch(job.kubectl, job.pod_name, self._container, _FINISH, run_dir)
            except KubectlError as error:
                self._lose(node, f"its files could not be fetched: {error}")

        in_parallel(finish_one, list(self.jobs))

    def _lose(self, node: str, why: str) -> None:
        del self.jobs[node]
        self.missing[node] = why
