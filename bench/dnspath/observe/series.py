"""Turning samples into rows of the `counters` table."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from dnspath.observe.kernel import Sample

_GAUGES = ("entries", "limit")
_WRAPPING_SOURCES = ("conntrack", "softnet")  # 32 bits wide


@dataclass(slots=True)
class _Latest:
    time_us: int
    raw: int
    value: int
    written: bool


class Series:
    """Counters only rise, whatever wraps or resets, and are written first, last and on both sides of each change.

    A large node has thousands of them, and nearly all stand still.
    """

    def __init__(self, node: str) -> None:
        self._node = node
        self._latest: dict[tuple[str, str, str], _Latest] = {}
        self._rows: list[dict[str, Any]] = []

    def add(self, time_us: int, samples: Iterable[Sample]) -> None:
        for source, scope, name, raw in samples:
            key = source, scope, name
            latest = self._latest.get(key)
            if latest is None or name in _GAUGES:
                latest = self._latest[key] = _Latest(time_us, raw, raw, False)
            elif raw == latest.raw:
                latest.time_us, latest.written = time_us, False
                continue
            else:
                self._write(key, latest)
                if raw > latest.raw:
                    rise = raw - latest.raw
                else:  # otherwise the link or its driver began again from zero
                    rise = (raw - latest.raw) % 2**32 if source in _WRAPPING_SOURCES else raw
                latest = self._latest[key] = _Latest(time_us, raw, latest.value + rise, False)
            self._write(key, latest)

    def close(self) -> None:
        for key, latest in self._latest.items():
            self._write(key, latest)

    def take_rows(self) -> list[dict[str, Any]]:
        rows, self._rows = self._rows, []
        return rows

    def _write(self, key: tuple[str, str, str], latest: _Latest) -> None:
        if not latest.written:
            latest.written = True
            source, scope, name = key
            row = {"time_us": latest.time_us, "node": self._node, "source": source, "scope": scope, "name": name}
            self._rows.append({**row, "value": latest.value})
