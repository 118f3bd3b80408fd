"""What `dnspath pcap` finds in a capture made elsewhere."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from dnspath.errors import InputError
from dnspath.packets.decode import DNS_PORT
from dnspath.packets.exchange import Loss
from dnspath.packets.files import CaptureFile
from dnspath.packets.matching import Matcher
from dnspath.packets.rows import loss_row, servers_text
from dnspath.packets.sieve import Sieve
from dnspath.packets.source import BATCH_BYTES, TCPDUMP_FILTER
from dnspath.packets.troubles import OUT_OF_ROOM

MAX_LISTED = 1000
_MAX_GROUPS = 20_000
OTHERS = "(others)"
GROUPINGS = {"by_cause": "cause", "by_client": "client", "by_server": "server", "by_name": "qname"}


class LossGroups:
    """Counts rows of the `losses` table by cause, client, server and name, and keeps the earliest."""

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self._groups: dict[str, Counter[str]] = {grouping: Counter() for grouping in GROUPINGS}
        self._earliest: list[tuple[int, int, Mapping[str, Any]]] = []
        self._added = 0
        for row in rows:
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        for grouping, column in GROUPINGS.items():
            group = self._groups[grouping]
            group[row[column] if row[column] in group or len(group) < _MAX_GROUPS else OTHERS] += 1
        self._added += 1
        push = heapq.heappush if self._added <= MAX_LISTED else heapq.heappushpop
        push(self._earliest, (-row["time_us"], -self._added, row))

    def as_json(self) -> dict[str, Any]:
        return {
            **{grouping: dict(group.most_common(MAX_LISTED)) for grouping, group in self._groups.items()},
            "losses": [row for _, _, row in sorted(self._earliest, reverse=True)],
        }


class _Survey:
    def __init__(self, path: Path, ports: Collection[int], timeout_s: float | None, batch_bytes: int) -> None:
        self._file = CaptureFile(path, batch_bytes)
        self._ports = ports
        self._matcher = Matcher(self._report, timeout_s=timeout_s)
        self._sieve = Sieve(self._matcher, ports)
        self._decoder = self._sieve.decoder
        self._groups = LossGroups()
        self._end_us: int | None = None
        self._possibly_later = 0

    def run(self) -> dict[str, Any]:
        file = self._file
        for frames in file:
            self._sieve.feed(frames)
        if not file.frames and file.ends_badly:
            raise InputError(f"{file.path} {file.ends_badly} before its first packet; copy it again, in binary mode")
        self._end_us = file.last_us
        self._matcher.finish()
        counts = self._matcher.counts
        # The file does not say when it dropped what, so each drop may have been a reply.
        counts.doubt(min(counts.unanswered, file.statistics.dropped or 0))
        return {
            **counts.totals(),
            "possibly_answered_later": min(self._possibly_later, counts.unanswered),
            "dropped_by_capture": file.statistics.dropped,
            "packets": file.frames,
            "start_us": file.first_us,
            "end_us": file.last_us,
            "queries_by_server": servers_text(counts.by_server),
            "notes": self._notes(),
            **self._groups.as_json(),
        }

    def _report(self, loss: Loss) -> None:
        row = loss_row(loss, self._decoder.copies)
        near_end = self._end_us is not None and self._end_us - loss.send.sent_us < self._matcher.troubles.timeout_us
        row["possibly_answered_later"] = near_end and not (loss.verdict or loss.resent)
        if row["possibly_answered_later"]:
            self._possibly_later += 1
            if row["cause"] == "never_answered":
                row["cause"] = "unknown"
            row["detail"] += "; the capture ended too soon to be sure"
        self._groups.add(row)

    def _notes(self) -> list[str]:
        file, decoder, counts = self._file, self._decoder, self._matcher.counts
        ports = ", ".join(map(str, sorted(self._ports)))
        unread = decoder.unreadable or decoder.unfinished or decoder.strange_gre
        notes = {
            f"the file {file.ends_badly} after packet {file.frames:,}; the counts stop there": file.ends_badly,
            f"packets of link type {', '.join(map(str, sorted(file.statistics.unknown_link_types)))} were skipped": (
                file.statistics.unknown_link_types
            ),
            f"{decoder.unreadable:,} packets were cut too short to read; capture with `tcpdump -s 0`": (
                decoder.unreadable
            ),
            f"the capture missed {decoder.streams.holes:,} stretches of TCP, so messages may be missing": (
                decoder.streams.holes
            ),
            f"{decoder.strange_gre:,} GRE packets were not decoded, since they carry neither IP nor Ethernet (ERSPAN, "
            "perhaps); any DNS in them is not counted": decoder.strange_gre,
            "some messages lack a fragment and are not counted, so their queries look unanswered; the filter `port 53` "
            f"alone does that, and `{TCPDUMP_FILTER}` does not": decoder.unfinished,
            "some queries repeat sooner than any resolver retries; if the file holds packets twice, its counts are too "
            "high: clean a mirror port's with `editcap -w 0.001`, and read merged captures one by one": (
                self._matcher.troubles.hasty_resends
            ),
            "the capture dropped packets, so some of the losses listed may not be real": file.statistics.dropped,
            f"it holds no DNS on port {ports}; give another with --port": not (
                counts.queries or counts.responses or counts.tcp_retransmits or unread
            ),
            "it holds no replies; if they were filtered out or took another route, none of this is loss": (
                counts.queries and not counts.responses
            ),
            f"it has {OUT_OF_ROOM}": self._matcher.troubles.settled_early,
        }
        return [note for note, applies in notes.items() if applies]


def survey(
    path: Path, *, ports: Collection[int] = (DNS_PORT,), timeout_s: float | None = None, batch_bytes: int = BATCH_BYTES
) -> dict[str, Any]:
    """The summary's `capture` object, and the losses behind it. docs/packets.md lists the keys."""
    return _Survey(path, ports, timeout_s, batch_bytes).run()
