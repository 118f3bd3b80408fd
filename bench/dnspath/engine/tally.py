"""Collecting finished lookups, and handing them on in batches."""

from __future__ import annotations

import heapq
import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnspath.engine.trace import Sent, describe
from dnspath.results.batch import ROW, Batch, Kind

FIELDS = 5  # of a row: due_s, start_s, end_s, user, kind
_ROW = struct.Struct(f"{FIELDS}d")
pack_row = _ROW.pack
_SLOWEST_TRACED = 20
_TRACES_PER_BATCH = 2000  # past that, only stalled lookups keep their queries


class Tally:
    """Times are on the monotonic clock until they are taken."""

    def __init__(self, worker: int, warmup_s: float) -> None:
        self.rows = bytearray()  # packed, which is the cheapest to add to and to convert
        self.trace_above_s = 0.0
        self.not_started: Counter[str] = Counter()
        self.recorded = 0  # lookups due after the warm-up
        self._worker = worker
        self._start_s, self._start_us = 0.0, 0
        self._warmup_us = round(warmup_s * 1e6)
        self._batched = 0
        self._blocks: list[NDArray[np.float64]] = []
        self._lasting_kinds: list[Kind] = []
        self._passing_kinds: dict[Kind, int] = {}  # numbered -1, -2...; forgotten with each batch
        self._slowest_s: list[float] = []
        self._queries: list[dict[str, Any]] = []
        self._traces = 0

    def begin(self, start_s: float, start_us: int) -> None:
        """The run's start, on the monotonic clock and on the wall."""
        self._start_s, self._start_us = start_s, start_us

    def lasting_kind(self, kind: Kind) -> int:
        self._lasting_kinds.append(kind)
        return len(self._lasting_kinds) - 1

    def add(self, due_s: float, start_s: float, end_s: float, user: int, kind: Kind, sent: Sequence[Sent] = ()) -> None:
        among_slowest = end_s - start_s > self.trace_above_s
        if among_slowest and not kind.stalled:
            heapq.heappush(self._slowest_s, end_s - start_s)
            if len(self._slowest_s) > _SLOWEST_TRACED:
                self.trace_above_s = heapq.heappop(self._slowest_s)
        notable = kind.failed or kind.retransmits or any(not isinstance(query.reply, bytes) for query in sent)
        if kind.stalled or among_slowest or (notable and self._traces < _TRACES_PER_BATCH):
            self._trace(sent)
        number = self._passing_kinds.setdefault(kind, -1 - len(self._passing_kinds))
        self.rows += pack_row(due_s, start_s, end_s, user, number)

    def add_block(self, rows: NDArray[np.float64]) -> None:
        self._blocks.append(rows)

    def _trace(self, sent: Sequence[Sent]) -> None:
        self._traces += 1
        identity = {"worker": self._worker, "lookup": self._batched + len(self.rows) // _ROW.size}
        offset_s = self._start_us / 1e6 - self._start_s
        self._queries.extend(identity | describe(query, offset_s)._asdict() for query in sent)

    def skip(self, cause: str, due_s: float) -> None:
        """A lookup that this machine kept from running. It is no row, so it is never the network's failure."""
        if round((due_s - self._start_s) * 1e6) >= self._warmup_us:
            self.not_started[cause] += 1

    def take(self) -> tuple[Batch, list[dict[str, Any]]]:
        """The lookups since the last call, and rows for the `queries` table."""
        packed = np.frombuffer(bytes(self.rows)).reshape(-1, FIELDS).T
        columns = np.concatenate([packed, *(block.T for block in self._blocks)], axis=1)
        self.rows.clear()
        self._blocks.clear()
        times = columns[:3]
        times -= self._start_s
        times *= 1e6
        due_us, start_us, end_us = np.rint(times, out=times).astype(np.int64)
        every_kind = [*reversed(self._passing_kinds), *self._lasting_kinds]
        numbers = columns[4].astype(np.intp) + len(self._passing_kinds)
        used = np.bincount(numbers) > 0
        kinds = [every_kind[number] for number in np.flatnonzero(used).tolist()]
        rows = np.empty(len(numbers), ROW)
        rows["start_us"], rows["latency_us"] = self._start_us + start_us, end_us - start_us
        rows["lag_us"], rows["user"], rows["kind"] = start_us - due_us, columns[3], (used.cumsum() - 1).take(numbers)
        batch, queries = Batch(self._worker, self._batched, kinds, rows), self._queries
        self._batched += len(rows)
        self.recorded += int(np.count_nonzero(due_us >= self._warmup_us))
        self._passing_kinds, self._queries, self._traces = {}, [], 0
        return batch, queries
