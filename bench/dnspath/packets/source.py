"""The bytes of a capture file, compressed or not, read piece by piece."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dnspath.errors import InputError

BATCH_BYTES = 2 << 20
TCPDUMP_FILTER = "port 53 or icmp or icmp6 or ip[6:2] & 0x1fff != 0 or ip6[6] = 44"  # later fragments have no port
_OPENERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_NOT_CAPTURES = {
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; run `zstd -dc FILE | dnspath pcap -`",
    b"\x04\x22\x4d\x18": "is compressed with lz4; run `lz4 -dc FILE | dnspath pcap -`",
    b"PK\x03\x04": "is a zip archive; unpack it and give the capture inside",
    b"\xff\xfe": "is UTF-16 text, as PowerShell's > makes of a capture; save it with `tcpdump -w FILE` and copy that",
}


class Damage(Exception):
    """The file makes no sense from here on."""


class CutOff(Exception):
    """The file ends in the middle of something."""


class Source:
    def __init__(self, file: io.BufferedIOBase, batch_bytes: int) -> None:
        self._file, self._batch_bytes = file, batch_bytes
        self._data, self._needed_bytes = b"", 0
        self.broken = False  # the compression ended early or was damaged

    def peek(self, size: int) -> bytes:
        """All that is read and not skipped: at least `size` bytes, unless the file ends first."""
        pieces, have = [self._data], len(self._data)
        while have < size and not self.broken:
            try:
                pieces.append(self._file.read1(size - have))
            except (EOFError, OSError, zlib.error, lzma.LZMAError):
                self.broken = True
                break
            if not pieces[-1]:
                break
            have += len(pieces[-1])
        self._data = b"".join(pieces)
        return self._data

    def next_batch(self, needed_bytes: int) -> bytes:
        """Empty at the end of a whole file. Until the next `skip`, later batches are no smaller."""
        self._needed_bytes = max(self._needed_bytes, needed_bytes)
        size = max(self._needed_bytes, self._batch_bytes)
        data = self.peek(size)[:size]
        if len(data) < needed_bytes and (data or self.broken):
            raise CutOff
        return data

    def skip(self, size: int) -> None:
        if size:
            self._data, self._needed_bytes = self._data[size:], 0


@contextlib.contextmanager
def open_source(path: Path, batch_bytes: int) -> Iterator[Source]:
    """A path of - is standard input."""
    with contextlib.ExitStack() as stack:
        try:
            file: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            start = file.peek(8)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}; give a pcap or pcapng file") from None
        for magic, opener in _OPENERS.items():
            if start.startswith(magic):
                file = stack.enter_context(opener(file))
        yield Source(file, batch_bytes)


def why_not_a_capture(start: bytes) -> str:
    for magic, reason in _NOT_CAPTURES.items():
        if start.startswith(magic):
            return reason
    if not start:
        return f"is empty; capture with `tcpdump -i any -w FILE '{TCPDUMP_FILTER}'`"
    if start[257:262] == b"ustar":
        return "is a tar archive; unpack it and give the capture inside"
    if b"\xd4\xc3\xb2\xa1" in start[:1000]:
        return "has text before the capture; keep tcpdump's messages out of it (no 2>&1, and no -t on kubectl exec)"
    if start[:200].isascii() and b"\0" not in start[:200]:
        return "is text, not packets; save them with `tcpdump -w FILE`"
    return "is not a pcap or pcapng file; `editcap -F pcapng` converts other formats"
