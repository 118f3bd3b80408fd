"""Which variant is better, by how much, and how surely. Failures count first, then stalls, then speed, then queries."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dnspath.analysis.groups import Group, cell_text
from dnspath.analysis.significance import SIGNIFICANT, counts_p, near_p99_cliff, permutation_p
from dnspath.analysis.wording import counted, listed, none_means, p_text
from dnspath.units import format_ms, format_share

_TOLERABLE = 0.001  # the share of lookups, as in the gate's default limits
_UNHEALTHY = 0.01
_RUNS_FOR_A_TEST = 5
_MOST_CELLS_TOLD = 4


class Ranking(NamedTuple):
    headline: str
    evidence: list[str]
    best: list[str]


def rank(groups: Sequence[Group]) -> Ranking:
    loaded = [group for group in groups if group.tally.count()]
    if not loaded:
        first, *others = map(_observed, groups)
        return Ranking(first.headline, first.evidence + [other.headline for other in others], [])
    cells: dict[str, list[Group]] = {}
    for group in loaded:
        cells.setdefault(cell_text(group.cell), []).append(group)
    if len(cells) in (1, len(loaded)):  # one cell, or one variant whose cells are the rivals
        return _rank_rivals(loaded)
    return _rank_cells(cells)


def _rank_cells(cells: dict[str, list[Group]]) -> Ranking:
    """Variants are compared within each cell of a sweep."""
    rankings = {cell: _rank_rivals(groups) for cell, groups in cells.items()}
    best = [label for ranking in rankings.values() for label in ranking.best]
    everyone = sorted((group for groups in cells.values() for group in groups), key=_trouble)
    wins = Counter(group.variant for group in everyone if group.label in best)
    if wins:
        most = max(wins.values())
        leaders = [variant for variant, count in wins.items() if count == most]
        headline = f"{_do(leaders, 'does', 'do')} best in {most} of the sweep's {len(cells)} cells."
    else:
        headline = f"No variant is better than the others in any of the sweep's {len(cells)} cells."
    evidence = [
        ranking.headline if ranking.best else f"{cell}: {ranking.headline}" for cell, ranking in rankings.items()
    ]
    evidence = evidence if len(cells) <= _MOST_CELLS_TOLD else []
    return Ranking(headline, [*evidence, _state(everyone[-1]), _state(everyone[0])], best)


def _rank_rivals(groups: Sequence[Group]) -> Ranking:
    leader, *others = ordered = sorted(groups, key=_trouble)
    if not others:
        return Ranking(_state(leader), _cliff(groups), [])
    worse = [group for group in groups if _excess_p(group, leader) <= SIGNIFICANT / len(others)]
    if not worse:
        return _rank_by_speed(ordered)
    level = [group for group in groups if group not in worse]
    worst = max(worse, key=_trouble)
    evidence = [_state(worst), _state(leader), _how_surely(worse, leader)]
    if worse[1:] and all(_suffer_alike(worst, group) for group in worse):
        evidence.append(f"{listed(_labels(worse))} cannot be told apart.")
    evidence += _cliff(groups)

    winners = [group for group in level if not _fails_too_often(group, groups)]
    if not winners:
        return Ranking(
            f"No variant is sound: even {leader.label} fails {_share(leader, 'failed')} of lookups.", evidence, []
        )
    if clean := [group for group in winners if _trouble(group) <= _TOLERABLE]:
        winners = clean
        verbs = ("rarely does", "rarely do") if any(map(_trouble, clean)) else ("does not", "do not")
    else:
        praise = "better, but not well" if _trouble(leader) > _UNHEALTHY else "better"
        verbs = (f"does {praise}", f"do {praise}")
    good = _do(_labels(winners), *verbs)
    fastest = min(winners, key=lambda group: group.summary["latency_ms"]["p50"])
    if slower := [group for group in winners if _slower(group, fastest, "p50")]:
        winners = [group for group in winners if group not in slower]
        slowest = max(slower, key=lambda group: group.summary["latency_ms"]["p50"])
        evidence.append(f"Of those that do best, {_faster(winners, fastest, slowest, 'p50')}")
    return Ranking(f"{_do(_labels(worse), *_symptom(worse))}; {good}.", evidence, _labels(winners))


def _rank_by_speed(groups: Sequence[Group]) -> Ranking:
    """For variants that stall and fail alike."""
    leader, worst = groups[0], groups[-1]
    evidence = [_state(worst), _state(leader)]
    doubtful = [group for group in groups if _trouble(group) > max(_TOLERABLE, 2 * _trouble(leader))]
    if doubtful:
        moments = counted(sum(reading.lookups.episodes for reading in worst.readings), "moment")
        evidence.append(f"That gap could be chance, since the trouble came at only {moments}; measure for longer.")
    sound = [group for group in groups if group not in doubtful and not _fails_too_often(group, groups)]
    shared = f"All variants {_symptom(groups)[1]} alike; " if _trouble(leader) > _TOLERABLE else ""
    percentiles = ("p50",) if _cliff(groups) else ("p50", "p99")
    for name in percentiles if sound else ():
        fastest, slowest = (pick(sound, key=lambda g: g.summary["latency_ms"][name]) for pick in (min, max))
        if surely := _slower(slowest, fastest, name):
            level = [group for group in sound if not _slower(group, fastest, name)]
            return Ranking(shared + _faster(level, fastest, slowest, name), [surely, *evidence], _labels(level))
    if heavy := [group for group in sound if any(sends_far_more(group, other) for other in sound)]:
        light = [group for group in sound if group not in heavy]
        few, many = (max(group.summary["queries_per_lookup"] or 0 for group in side) for side in (light, heavy))
        headline = f"{_do(_labels(light), 'sends', 'send')} fewer queries: {few:.1f} a lookup against {many:.1f}."
        return Ranking(
            shared + headline, ["In stalls, failures and speed they cannot be told apart.", *evidence], _labels(light)
        )
    if _trouble(leader) > _TOLERABLE:
        headline = f"All variants {_symptom(groups)[1]}, and they cannot be told apart."
    else:
        headline = "The variants cannot be told apart."
    if min(len(group.runs) for group in groups) < _RUNS_FOR_A_TEST:
        evidence.append(f"Small differences in speed need --repeat {_RUNS_FOR_A_TEST} to stand out from noise.")
    return Ranking(headline, evidence + _cliff(groups), [])


def _faster(level: Sequence[Group], fastest: Group, slowest: Group, percentile: str) -> str:
    quick, slow = (format_ms(group.summary["latency_ms"][percentile]) for group in (fastest, slowest))
    return f"{_do(_labels(level), 'is', 'are')} faster: {percentile} {quick} against {slow} for {slowest.label}."


def sends_far_more(group: Group, other: Group) -> bool:
    """Of the same names, so that the difference is the resolver's doing."""
    mine, theirs = (side.summary["queries_per_lookup"] for side in (group, other))
    return bool(mine and theirs and mine >= 1.3 * theirs and group.settings["names"] == other.settings["names"])


def _slower(group: Group, other: Group, percentile: str) -> str:
    """How surely it is slower; empty if it is not."""
    slow, quick = (max(side.summary["latency_ms"][percentile], 0.001) for side in (group, other))
    logs = [
        [math.log(max(ms, 0.001)) for r in side.readings if (ms := r.summary["latency_ms"][percentile]) is not None]
        for side in (group, other)
    ]
    if min(map(len, logs)) >= _RUNS_FOR_A_TEST:
        if slow > 1.12 * quick and (p_value := permutation_p(*logs)) <= SIGNIFICANT:
            return f"The difference holds across the repeats ({p_text(p_value)})."
        return ""
    # The generator's lag shows how noisy the machine was. One hiccup can move a run's p99 further still.
    lags_ms = [reading.lookups.lag_ms["p99"] or 0 for side in (group, other) for reading in side.readings]
    noise_ms = max(1 if percentile == "p50" else 50, *lags_ms)
    if slow < 2 * quick or slow - quick < noise_ms or min(logs[0]) <= max(logs[1]):
        return ""
    return f"That is {slow / quick:,.0f} times; --repeat {_RUNS_FOR_A_TEST} would test it against noise between runs."


def _trouble(group: Group) -> float:
    return group.tally.troubled() / group.tally.count()


def _excess_p(group: Group, other: Group) -> float:
    """Whether it stalls or fails more. Lookups that met trouble at one moment count as one piece of evidence."""
    count, other_count = group.tally.troubled(), other.tally.troubled()
    if _trouble(group) <= 1.25 * _trouble(other):
        return 1.0
    episodes = sum(reading.lookups.episodes for side in (group, other) for reading in side.readings)
    weight = episodes / (count + other_count)
    return counts_p(round(count * weight), group.tally.count(), round(other_count * weight), other.tally.count())


def _suffer_alike(worst: Group, group: Group) -> bool:
    failed, other_failed = (side.tally.share(failed=True) or 0 for side in (worst, group))
    return _excess_p(worst, group) > SIGNIFICANT and abs(failed - other_failed) <= 0.25 * _trouble(worst)


def _fails_too_often(group: Group, rivals: Sequence[Group]) -> bool:
    """Failing is quick, so it must never look like winning."""
    failed = group.tally.share(failed=True) or 0
    fewest = min(rival.tally.share(failed=True) or 0 for rival in rivals)
    return failed > _UNHEALTHY or failed > max(_TOLERABLE, 2 * fewest)


def _how_surely(worse: Sequence[Group], leader: Group) -> str:
    p_value = max(_excess_p(group, leader) for group in worse)
    runs = min(len(group.runs) for group in [*worse, leader])
    return f"The gap is beyond chance ({p_text(p_value)}; {counted(runs, 'run')} of each)."


def _state(group: Group) -> str:
    lookups, stalled, failed = (group.summary[key] for key in ("lookups", "stalled", "failed"))
    if stalled:
        wait = format_ms(float(np.median(group.stalled_us())) / 1000)
        text = f"{stalled:,} of {lookups:,} lookups stalled ({_share(group, 'stalled')}), typically for {wait}"
    else:
        text = f"no stalls in {counted(lookups, 'lookup')}, {none_means(lookups)}"
    if failed:
        failures = f"{failed:,} of {lookups:,} lookups failed ({_share(group, 'failed')})"
        text = f"{text}; {failed:,} failed ({_share(group, 'failed')})" if stalled else f"{failures}, with no stall"
    return f"{group.label}: {text}."


def _cliff(groups: Sequence[Group]) -> list[str]:
    near = _labels([group for group in groups if near_p99_cliff(group.summary["stalled"], group.summary["lookups"])])
    text = f"The stalled share of {listed(near)} is so near 1% that p99 jumps by chance; go by the share."
    return [text] if near else []


def _observed(group: Group) -> Ranking:
    capture = group.summary["capture"]
    if not capture:
        return Ranking(f"{group.label}: no lookups were made, and no packets were captured.", [], [])
    queries, lost = capture["queries"], capture["unanswered"]
    if not queries:
        return Ranking(f"{group.label}: no DNS queries were seen.", [], [])
    if lost:
        headline = f"{group.label}: {lost:,} of {queries:,} queries went unanswered ({format_share(lost / queries)})."
    else:
        headline = f"{group.label}: none of {queries:,} queries was lost, {none_means(queries)}."
    if late := group.losses.late:
        headline += f" Replies came too late for {late:,}{' more' if lost else ''}."
    evidence = [
        f"The {what} hit most: {listed([f'{key} ({count:,})' for key, count in counts.most_common(3)])}."
        for what, counts in (("clients", group.losses.clients), ("names", group.losses.names))
        if counts
    ]
    return Ranking(headline, evidence, [])


def _symptom(groups: Sequence[Group]) -> tuple[str, str]:
    """The verb, in the singular and the plural."""
    fails = [group.summary["failed"] * 2 >= group.tally.troubled() for group in groups]
    return (
        ("fails", "fail") if all(fails) else ("stalls or fails", "stall or fail") if any(fails) else ("stalls", "stall")
    )


def _share(group: Group, flag: str) -> str:
    return format_share(group.tally.share(**{flag: True}) or 0)


def _labels(groups: Sequence[Group]) -> list[str]:
    return [group.label for group in groups]


def _do(labels: Sequence[str], singular: str, plural: str) -> str:
    return f"{listed(labels)} {singular if len(labels) == 1 else plural}"
