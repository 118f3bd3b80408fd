"""The comparison's tables as plain cells, for the terminal, the page and Markdown alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dnspath.analysis.groups import Group
from dnspath.units import format_ms, format_share

NOT_MEASURED = "-"
INVALID_MARK = " (invalid)"


class Table(NamedTuple):
    """The first `text_columns` hold words, and the rest hold figures."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1

    @property
    def unbroken_headings(self) -> list[str]:
        """A terminal breaks a heading at each space, so some have one after a slash."""
        return [heading.replace("/ ", "/") for heading in self.headings]

    def only(self, *headings: str) -> Table:
        columns = [self.headings.index(heading) for heading in headings]
        return Table(headings, [[row[column] for column in columns] for row in self.rows], self.text_columns)


def figure(value: float | None, write: Callable[[float], str] = "{:,.0f}".format) -> str:
    return NOT_MEASURED if value is None else write(value)


def row_label(group: Group) -> str:
    return group.label + ("" if group.summary["valid"] else INVALID_MARK)


def lookups_table(groups: Sequence[Group]) -> Table:
    rows = [
        [
            row_label(group),
            figure(group.summary["lookups"]),
            *(figure(group.summary["latency_ms"][name], format_ms) for name in ("p50", "p99", "p999")),
            *(figure(group.tally.share(**{flag: True}), format_share) for flag in ("stalled", "slow", "failed")),
        ]
        for group in groups
    ]
    return Table(["variant", "lookups", "p50", "p99", "p99.9", "stalled", "slow", "failed"], rows)


def packets_table(groups: Sequence[Group]) -> Table:
    rows = []
    for group in groups:
        summary = group.summary
        capture, conntrack = summary["capture"] or {}, summary["conntrack"] or {}
        retransmits = capture.get("retransmits") if summary["retransmits"] is None else summary["retransmits"]
        rows.append(
            [
                row_label(group),
                figure(summary["rate"]["achieved"]),
                figure(summary["queries_per_lookup"], "{:.1f}".format),
                *map(figure, (capture.get("unanswered"), retransmits)),
                *(figure(conntrack.get(name)) for name in ("peak_entries", "drop")),
            ]
        )
    return Table(
        ["variant", "lookups/s", "queries/ lookup", "lost", "retransmits", "conntrack peak", "conntrack drops"], rows
    )
