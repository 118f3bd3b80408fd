"""Feeding Locust's own statistics, in bulk."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any

import numpy as np
from locust.env import Environment
from locust.stats import StatsEntry, StatsError
from numpy.typing import NDArray

from dnspath.engine.fine_times import bucket_ms
from dnspath.results.batch import Batch, Kind

MAX_ROWS = 50  # names shown apart in Locust's table; later ones go under their class


class Feed:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._names: set[str] = set()

    def _row(self, kind: Kind) -> tuple[str, str]:
        if len(self._names) < MAX_ROWS:
            self._names.add(kind.name)
        return kind.name if kind.name in self._names else f"(other {kind.name_class} names)", kind.types

    def add(self, batch: Batch) -> None:
        """A request event costs as much as a fifth of a lookup, so it is fired only if something else listens."""
        latency_ms = batch.rows["latency_us"] / 1000
        if len(self._environment.events.request._handlers) > 1:
            self._fire_events(batch, latency_ms)
            return
        stats = self._environment.stats
        kinds_of_row: dict[tuple[str, str, str | None], list[int]] = defaultdict(list)
        for number, kind in enumerate(batch.kinds):
            kinds_of_row[*self._row(kind), kind.outcome if kind.failed else None].append(number)
        group_of_kind = np.empty(len(batch.kinds), np.int32)
        for group, numbers in enumerate(kinds_of_row.values()):
            group_of_kind[numbers] = group
        groups = group_of_kind[batch.rows["kind"]]
        for group, (name, method, error) in enumerate(kinds_of_row):
            entry = _entry(StatsEntry(stats, name, method), latency_ms[groups == group], failed=error is not None)
            stats.get(name, method).extend(entry)
            stats.total.extend(entry)
            if error:
                record = stats.errors.setdefault(
                    StatsError.create_key(method, name, error), StatsError(method, name, error)
                )
                record.occurred()
                record.occurrences += entry.num_failures - 1

    def _fire_events(self, batch: Batch, latency_ms: NDArray[np.float64]) -> None:
        rows = zip(batch.rows["kind"].tolist(), batch.rows["start_us"].tolist(), latency_ms.tolist(), strict=True)
        for number, start_us, response_time_ms in rows:
            kind = batch.kinds[number]
            name, method = self._row(kind)
            self._environment.events.request.fire(
                request_type=method,
                name=name,
                response_time=response_time_ms,
                response_length=0,
                response=None,
                start_time=start_us / 1e6,
                context=kind._asdict(),
                exception=kind.outcome if kind.failed else None,
            )


def _entry(entry: Any, latency_ms: NDArray[np.float64], *, failed: bool) -> Any:
    now_s, count = time.time(), len(latency_ms)
    entry.num_requests = entry.num_reqs_per_sec[int(now_s)] = count
    if failed:
        entry.num_failures = entry.num_fail_per_sec[int(now_s)] = count
    entry.last_request_timestamp = now_s
    entry.total_response_time = float(latency_ms.sum())
    entry.min_response_time, entry.max_response_time = float(latency_ms.min()), float(latency_ms.max())
    unit = 10.0 ** (np.floor(np.log10(np.maximum(latency_ms, 0.001))) - 1)
    for value, times in zip(*np.unique(np.rint(latency_ms / unit) * unit, return_counts=True), strict=True):
        entry.response_times[bucket_ms(value)] += int(times)
    return entry
