"""Clues from the packets that went missing and from the kernel's counters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dnspath.analysis.groups import Group
from dnspath.analysis.losses import Spot, point_facts

_OUTSIDE_CLASSES = ("external", "unique", "missing")  # their search ends at the upstream resolver
_KIND_OF_CAUSE = {
    "never_answered": "server_silent",
    "late": "server_silent",
    "icmp": "server_down",
    "wrong_source": "wrong_source",
}
_EXPLAINS = 0.25  # a counter must rise by this share of the losses to be blamed for them


class Clue(NamedTuple):
    kind: str  # a key of ADVICE
    weight: float  # about the share of lookups that it hit
    evidence: str


def packet_clues(group: Group) -> Iterator[Clue]:
    spots = group.losses.spots
    if not spots:
        if stalled := group.tally.count(stalled=True):
            clue = Clue("unplaced", stalled / group.tally.count(), f"{stalled:,} lookups waited out a timeout")
            yield _explain_unplaced(group, clue, stalled)
        return
    total = spots.total()
    harm = group.tally.troubled() / group.tally.count() if group.tally.count() else 1
    places: dict[str, Counter[Spot]] = {}
    for spot, count in spots.items():
        places.setdefault(_kind_of(group, spot), Counter())[spot] = count
    for kind, found in places.items() if harm else ():
        lost = found.total()
        which = f"all {total:,}" if lost == total > 1 else f"{lost:,} of {total:,}"
        clue = Clue(kind, harm * lost / total, f"{which} unanswered queries {_fate(found)}")
        if kind == "node_drop":
            yield _blame_kernel(group, clue, lost, placed=True) or _blame_ceiling(group, clue) or clue
        elif kind == "server_silent":
            yield _blame_server(group, clue, lost) or clue
        elif kind == "unplaced":
            yield _explain_unplaced(group, clue, lost)
        else:
            yield clue


def _kind_of(group: Group, spot: Spot) -> str:
    roles = {point_facts(group.manifest.get("captures", {}), point).get("role") for point in spot.points}
    if "upstream" in roles:
        return _upstream_kind(group)
    if spot.cause in ("lost_out", "lost_back"):
        if spot.inside:
            return "node_drop"
        # From a pod's own interface to another node, the client's node is a suspect too.
        return "link_loss" if spot.between_nodes and "client" not in roles else "unplaced"
    return _KIND_OF_CAUSE.get(spot.cause, "unplaced")


def _place(spot: Spot) -> str:
    """Whichever way the packet was going."""
    if spot.inside:
        return f"inside {spot.inside}"
    return f"between {' and '.join(sorted(spot.points))}" if spot.between_nodes else spot.where


def _fate(spots: Counter[Spot]) -> str:
    spot = spots.most_common(1)[0][0]
    if spot.cause in ("lost_out", "lost_back"):
        return f"were lost{', most often' if len(set(map(_place, spots))) > 1 else ''} {_place(spot)}"
    if spot.cause == "unknown":
        return "could not be followed"
    return f"were {spot.what}" + (f" ({spot.where})" if len(spots) == 1 and spot.last_seen else "")


def _explain_unplaced(group: Group, clue: Clue, lost: int) -> Clue:
    return _blame_kernel(group, clue, lost, placed=False) or _blame_server(group, clue, lost) or clue


def _because(clue: Clue, kind: str, evidence: str) -> Clue:
    return Clue(kind, clue.weight, f"{clue.evidence}, and {evidence}")


def _blame_kernel(group: Group, clue: Clue, lost: int, *, placed: bool) -> Clue | None:
    """`drop` alone is a full table; `drop` with `insert_failed` is a clash that the kernel could not resolve."""
    drop, failed, evicted, clashes, chains = (
        group.rise("conntrack", name)
        for name in ("drop", "insert_failed", "early_drop", "clash_resolve", "chain_toolong")
    )
    enough = _EXPLAINS * lost
    if chains >= enough:
        return _because(clue, "long_chains", _rose(chain_toolong=chains))
    if drop - failed >= enough or (evicted >= enough and failed < enough):
        return _because(clue, "table_full", _rose(drop=drop, early_drop=evicted))
    # Resolved clashes lose nothing by themselves, so they count only against packets seen to vanish inside a node.
    if max(failed, clashes if placed else 0) < enough:
        return None
    # A race takes one packet of a pair. A kernel that counts clashes also resolves them, so there
    # `insert_failed` is left for two different flows that want one port.
    halves = _share_of_half_lost_pairs(group)
    moved = _rose(insert_failed=failed, clash_resolve=clashes)
    if halves is not None and halves > 0.8 and (failed < enough or not _counts_clashes(group)):
        return _because(clue, "race", f"{moved}; {halves:.0%} of the pairs that were hit lost only one half")
    return _because(clue, "nat_collision", moved) if failed >= enough else None


def _rose(**counters: int) -> str:
    (name, rise), *others = ((name, rise) for name, rise in counters.items() if rise)
    return f"conntrack's {name} rose by {rise:,}" + "".join(f" and {name} by {rise:,}" for name, rise in others)


def _counts_clashes(group: Group) -> bool:
    return any(reading.counters.select("conntrack", "clash_resolve") for reading in group.readings)


def _share_of_half_lost_pairs(group: Group) -> float | None:
    """Of the sockets that sent two queries and missed a reply, the share that got the other one."""
    halves = hit = 0
    keys = ["worker", "lookup", "socket"]
    for run in group.runs:
        for batch in run.batches("queries", [*keys, "wait_us", "retransmit"]):
            first_tries = pa.Table.from_batches([batch]).filter(pc.invert(batch["retransmit"]))
            sockets = first_tries.group_by(keys, use_threads=False).aggregate([([], "count_all"), ("wait_us", "count")])
            replies = sockets["wait_us_count"].to_numpy()[sockets["count_all"].to_numpy() == 2]
            halves, hit = halves + int((replies == 1).sum()), hit + int((replies < 2).sum())
    return halves / hit if hit else None


def _blame_ceiling(group: Group, clue: Clue) -> Clue | None:
    """A table that stops growing while whole new flows are dropped is full, whatever the limit claims."""
    peak = (group.readings[0].summary["conntrack"] or {}).get("peak_entries")
    if not peak or not group.tally.count() or (_share_of_half_lost_pairs(group) or 0) > 0.2:
        return None
    reading = group.readings[0]
    for series in reading.counters.select("conntrack", "entries", reading.with_role("nodes", "client")):
        first_loss_us = pc.min(group.runs[0].table("losses", ["time_us"])["time_us"]).as_py()
        during = series.value[(series.time_us > (first_loss_us or 0)) & (series.time_us <= _end_us(group))]
        if len(during) >= 3 and during.min() >= 0.95 * peak and series.value[0] < 0.5 * peak:
            return _because(clue, "table_full", f"the table stopped growing at {peak:,} entries when the losses began")
    return None


def _end_us(group: Group) -> int:
    return int(group.manifest.get("window", {}).get("end_us", 0))


def _blame_server(group: Group, clue: Clue, lost: int) -> Clue | None:
    if (overflows := group.rise("udp", "receive_buffer_errors")) >= _EXPLAINS * lost:
        return _because(clue, "server_overload", f"UDP receive buffer errors rose by {overflows:,}")
    # The kernel limits how many ICMP errors it sends, so most queries to a dead server get none.
    if (closed := group.rise("udp", "no_ports")) >= _EXPLAINS * lost and not _mostly_late(group):
        return Clue(
            "server_down",
            clue.weight,
            f"{lost:,} queries went unanswered, and UDP counted {closed:,} packets to a closed port",
        )
    if outside_only(group) or group.rise("nic", "linklocal_allowance_exceeded") >= _EXPLAINS * lost:
        return upstream_clue(group, clue)
    return None


def _mostly_late(group: Group) -> bool:
    """Late replies meet a closed port too: the client's."""
    return 2 * group.losses.late >= group.losses.spots.total()


def outside_only(group: Group) -> bool:
    """Whether the trouble spares the cluster's own names."""
    inside = group.tally.where(name_class="service")
    outside = [group.tally.where(name_class=name_class) for name_class in _OUTSIDE_CLASSES]
    hit, count = sum(part.troubled() for part in outside), sum(part.count() for part in outside)
    if not hit or not inside.count():
        return False
    # Outside names send more queries, so even loss that spares nobody hits them several times as often.
    expected = hit / count * inside.count() / 5
    return expected >= 5 and inside.troubled() <= expected / 10


def upstream_clue(group: Group, clue: Clue) -> Clue:
    if dropped := group.rise("nic", "linklocal_allowance_exceeded"):
        return _because(clue, "upstream_limit", f"linklocal_allowance_exceeded rose by {dropped:,}")
    return _because(clue, _upstream_kind(group), "the cluster's own names were spared")


def _upstream_kind(group: Group) -> str:
    """If asking again often works, the resolver is there, and only misses some."""
    recovered = group.tally.count(stalled=True, failed=False)
    return "upstream_loss" if recovered > 0.2 * group.tally.troubled() else "upstream"
