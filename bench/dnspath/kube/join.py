"""What a run's folder must say once the nodes' data is in it: what that covers, and what cluster it was."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import pyarrow.compute as pc

from dnspath.kube.kubectl import Object
from dnspath.results.recorder import Recorder
from dnspath.results.stored import StoredRun

PARTIAL = "partial"  # the role of a node or capture whose figures would pass for the whole load's, and are not
_MOST_QUERIES_OF_A_LOOKUP = 64  # for the system profile, which cannot count them
_TOLERATED_DISAGREEMENT = 0.01
_LEAST_SEEN = 0.75  # of the queries sent; the two counts part a little at the edges of a run


def note_coverage(
    run: StoredRun,
    recorder: Recorder,
    load_nodes: Collection[str],
    missing: Mapping[str, str],
    capture_fault: str | None,
) -> None:
    """`missing` says why a node has no observer. A total over some of the load's nodes is never given as the run's."""
    manifest = run.manifest
    for node in missing.keys() - set(load_nodes):
        recorder.note({"not_measured": {f"DNS node {node}": missing[node]}})
    absent = next((missing[node] for node in load_nodes if node in missing), None)
    if why := absent or manifest.get("not_measured", {}).get("conntrack"):
        _withdraw(recorder, "conntrack", why, "nodes", _of_clients(manifest, "nodes"))
    points = _of_clients(manifest, "captures")
    why = absent or capture_fault or manifest.get("not_measured", {}).get("capture") or _contradiction(run, points)
    if why:
        _withdraw(recorder, "capture", why, "captures", points)


def note_cluster(run: StoredRun, recorder: Recorder, load_nodes: Collection[str], cluster: Object) -> None:
    """`cluster` is what is known without an observer."""
    nodes = [run.manifest.get("nodes", {}).get(node, {}) for node in load_nodes]
    modes = sorted({node["proxy_mode"] for node in nodes if node.get("proxy_mode")})
    rules = [node["masquerade"] for node in nodes if node.get("masquerade") is not None]
    answers = {node.get("tracked") for node in nodes}
    tracked = True if True in answers else False if answers == {False} else None
    facts = {
        **cluster,
        "proxy_mode": ", ".join(modes) or cluster.get("proxy_mode"),
        "masquerade": list(dict.fromkeys(rule for each in rules for rule in each)) if rules else None,
        "tracked": tracked,
    }
    recorder.note({"cluster": facts})
    for node, offset_s in clock_offsets_s(run).items():
        recorder.note({"notes": [f"the clock of {node} is off by {offset_s:+.1f} s, and its counters' times with it"]})
    if tracked:
        recorder.note({"notes": ["the load's queries were tracked by the node's conntrack"]})
    elif tracked is False:
        bypass = "the load's queries were not tracked by conntrack (NOTRACK, or an eBPF data plane)"
        recorder.note({"notes": [f"{bypass}, so any conntrack figures are of the node's other traffic"]})


def clock_offsets_s(run: StoredRun) -> dict[str, float]:
    """For the load's nodes whose clocks disagree with the master's."""
    workers = run.manifest.get("workers", {}).values()
    return {worker["node"]: worker["clock_offset_us"] / 1e6 for worker in workers if worker.get("clock_offset_us")}


def _of_clients(manifest: Object, section: str) -> dict[str, Object]:
    return {name: entry for name, entry in manifest.get(section, {}).items() if entry.get("role") == "client"}


def _withdraw(recorder: Recorder, what: str, why: str, section: str, names: Collection[str]) -> None:
    recorder.note({"not_measured": {what: why}})
    for name in names:
        recorder.note({section: {name: {"role": PARTIAL}}})


def _contradiction(run: StoredRun, points: Mapping[str, Object]) -> str | None:
    """An eBPF data plane can hand packets to a pod past its link's end on the node, and they would look lost."""
    sent = counted = of_troubled = 0
    for batch in run.batches("lookups", ["warmup", "queries", "stalled", "failed"]):
        lookups = batch.filter(pc.invert(batch["warmup"]))
        queries = lookups["queries"].fill_null(_MOST_QUERIES_OF_A_LOOKUP)
        sent += pc.sum(queries).as_py() or 0
        counted += pc.sum(lookups["queries"]).as_py() or 0
        of_troubled += pc.sum(queries.filter(pc.or_(lookups["stalled"], lookups["failed"]))).as_py() or 0
    seen, unanswered, dropped = (
        sum(point.get(key, 0) for point in points.values()) for key in ("queries", "unanswered", "dropped_by_capture")
    )
    # musl asks all its nameservers at once, so one of them can be silent with no lookup the worse for it.
    profiles = run.manifest["spec"]["pod"]["profile"]
    races = any(name.startswith("musl") for name in profiles) and run.manifest["resolv_conf"].count("nameserver") > 1
    if (sent and not seen) or seen + dropped < _LEAST_SEEN * counted:
        return "the node missed the load's queries on its pods' links, as happens with some data planes and meshes"
    if unanswered > of_troubled + _TOLERATED_DISAGREEMENT * seen and not races:
        return "the node did not see replies that the load received, as happens with eBPF host routing"
    return None
