"""The finding in plain sentences: which variant is better and how surely, why the others stall, and what to change.

It rests on what was observed, never on a scenario's faults, so it works the same in a real cluster.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dnspath.analysis.finding.causes import Cause, find_causes
from dnspath.analysis.finding.ranking import rank
from dnspath.analysis.groups import Group


@dataclass(frozen=True)
class Finding:
    headline: str
    evidence: list[str]
    best: list[str]  # empty when there is no winner
    causes: list[Cause]


def find(groups: Sequence[Group]) -> Finding:
    """Invalid runs take no part: their trouble may be the harness's."""
    valid = [group for group in groups if group.summary["valid"]]
    if not valid:
        return Finding(
            "No finding: the measurement is not valid. Mend what the warning names, and run again.", [], [], []
        )
    ranking = rank(valid)
    left_out = [f"{group.label} is left out, since it has an invalid run." for group in groups if group not in valid]
    return Finding(ranking.headline, ranking.evidence + left_out, ranking.best, find_causes(valid))
