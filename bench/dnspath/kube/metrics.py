"""The DNS servers' own Prometheus counters, read before and after a run."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dnspath.kube.discovery import DnsPod
from dnspath.kube.jobs import program
from dnspath.kube.kubectl import Kubectl, KubectlError, Object
from dnspath.results.recorder import Recorder

_SAMPLE = re.compile(r'^(\w+)(?:\{((?:[^"}]|"(?:[^"\\]|\\.)*")*)\})? (\S+)', re.MULTILINE)
_KEPT = re.compile(r"coredns_\w+_total|process_cpu_seconds_total")
_TOTALS = {
    "queries": "coredns_dns_requests_total",
    "hits": "coredns_cache_hits_total",
    "misses": "coredns_cache_misses_total",
    "cpu_s": "process_cpu_seconds_total",
}


class Page(NamedTuple):
    time_us: int
    counters: dict[str, float]  # summed over their labels, but for the response code
    version: str | None
    started_s: float | None


def parse_page(text: str, time_us: int) -> Page | None:
    """None if it is not CoreDNS's."""
    counters: dict[str, float] = Counter()  # type: ignore[assignment]
    version = started_s = None
    for name, label_text, number in _SAMPLE.findall(text):
        labels = dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', label_text))
        try:
            value = float(number)
        except ValueError:
            continue
        if name == "coredns_build_info":
            version = labels.get("version", "")
        elif name == "process_start_time_seconds":
            started_s = value
        elif _KEPT.fullmatch(name) and math.isfinite(value):
            counters[f"{name}{{rcode={labels['rcode']}}}" if "rcode" in labels else name] += value
    return None if version is None else Page(time_us, dict(counters), version, started_s)


def read_pages(
    kubectl: Kubectl, pod: str, container: str, servers: Sequence[DnsPod], their_namespace: str
) -> dict[DnsPod, Page | None]:
    """From one of the run's pods, or else through the API server, which network policies often let in."""
    if not servers:
        return {}
    hosts = [f"[{server.address}]" if ":" in server.address else server.address for server in servers]
    urls = [f"http://{host}:{server.metrics_port}/metrics" for host, server in zip(hosts, servers, strict=True)]
    try:
        answer = json.loads(kubectl.execute(pod, container, *program("probe", "scrape", *urls)))
    except (KubectlError, ValueError):
        return dict.fromkeys(servers)
    return {
        server: parse_page(text or _through_api_server(kubectl, server, their_namespace), answer["time_us"])
        for server, text in zip(servers, answer["pages"], strict=True)
    }


def _through_api_server(kubectl: Kubectl, server: DnsPod, namespace: str) -> str:
    path = f"/api/v1/namespaces/{namespace}/pods/{server.name}:{server.metrics_port}/proxy/metrics"
    try:
        return kubectl.run("get", f"--raw={path}", timeout_s=5)
    except KubectlError:
        return ""


def record_metrics(
    recorder: Recorder, role: str, before: Mapping[DnsPod, Page | None], after: Mapping[DnsPod, Page | None]
) -> None:
    for server, first in before.items():
        last = after.get(server)
        facts: Object = {"role": role, "stand_in": False, "addresses": [server.address], "node": server.node}
        if first is None or last is None:
            why = f"no CoreDNS metrics could be read at port {server.metrics_port}, from a pod or by the API's proxy"
            recorder.note({"not_measured": {f"{role.replace('-', '_')}_metrics": why}})
        elif first.started_s is not None and abs((last.started_s or 0) - first.started_s) > 2:
            recorder.note({"notes": [f"{server.name} restarted during the run, so its counters are left out"]})
        else:
            # A counter appears only once it has counted something.
            start = dict.fromkeys(last.counters, 0.0) | first.counters
            rises = {key: last.counters[name] - start[name] for key, name in _TOTALS.items() if name in last.counters}
            facts |= {key: round(rise, 3) if key == "cpu_s" else round(rise) for key, rise in rises.items()}
            where = {"node": server.node, "source": "metrics", "scope": server.name}
            for time_us, counters in ((first.time_us, start), (last.time_us, last.counters)):
                rows = ({"time_us": time_us, **where, "name": name, "value": n} for name, n in counters.items())
                recorder.append("counters", rows)
        if page := first or last:
            facts |= {"kind": "coredns", "version": page.version}
        recorder.note({"servers": {server.name: facts}})
