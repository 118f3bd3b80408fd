"""Putting fragmented IP datagrams together. One with a piece missing reached nobody, so it is never passed on."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

_KEPT_US = 30_000_000  # as long as Linux waits
_MAX_PIECES = 10_000
_HEAD_BYTES = 2048  # more than the headers and any question


@dataclass(slots=True)
class _Datagram:
    began_us: int
    pieces: dict[int, tuple[int, bytes]] = field(default_factory=dict)  # offset: size, and the bytes captured
    received: int = 0
    size: int | None = None


class Fragments:
    def __init__(self) -> None:
        self._datagrams: OrderedDict[Hashable, _Datagram] = OrderedDict()
        self._pieces = 0

    def head(self, key: Hashable) -> bytes:
        """The first piece of an unfinished datagram, if it has come."""
        datagram = self._datagrams.get(key)
        return datagram.pieces[0][1] if datagram and 0 in datagram.pieces else b""

    def add(
        self, key: Hashable, now_us: int, offset: int, size: int, data: bytes, *, last: bool
    ) -> tuple[bytes, int] | None:
        """With the final piece, returns the datagram's start and its whole size."""
        while self._datagrams:
            oldest_key, oldest = next(iter(self._datagrams.items()))
            if self._pieces < _MAX_PIECES and now_us - oldest.began_us < _KEPT_US:
                break
            self._forget(oldest_key)
        datagram = self._datagrams.setdefault(key, _Datagram(now_us))
        if offset not in datagram.pieces:
            self._pieces += 1
            datagram.received += size
            datagram.pieces[offset] = size, data[: max(0, _HEAD_BYTES - offset)]
        if last:
            datagram.size = offset + size
        if datagram.size is None or datagram.received < datagram.size:
            return None
        self._forget(key)
        head, covered = b"", 0
        for start, (length, captured) in sorted(datagram.pieces.items()):
            if start != covered:
                return None  # Linux drops a datagram whose pieces overlap
            if start == len(head):
                head += captured
            covered += length
        return head, datagram.size

    def _forget(self, key: Hashable) -> None:
        self._pieces -= len(self._datagrams.pop(key).pieces)
