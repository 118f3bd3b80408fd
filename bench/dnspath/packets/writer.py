"""Writing a pcap file of bounded size, in the cooked form that `tcpdump -i any` uses."""

from __future__ import annotations

import contextlib
import struct
from pathlib import Path

from dnspath.packets.links import COOKED_V2

SNAP_BYTES = 65_535
_FILE_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, SNAP_BYTES + 20, COOKED_V2)
_RECORD = struct.Struct("<IIII").pack
_COOKED = struct.Struct("!H2xIHBB8x").pack
_COOKED_BYTES = 20


def cooked_header(protocol: int, interface_index: int, link_type: int, packet_type: int) -> bytes:
    return _COOKED(protocol, interface_index, link_type, packet_type, 0)


class PcapWriter:
    """Holds packets until `flush`. Once the file or the disk is full, it takes no more."""

    def __init__(self, path: Path, cap_bytes: int) -> None:
        self.ended_us: int | None = None  # packets from this time on are not in the file
        self.error: OSError | None = None
        self._path = path
        self._room_bytes = cap_bytes - len(_FILE_HEADER)
        self._written_bytes = 0
        self._held = [_FILE_HEADER]
        self._held_from_us: int | None = None

    def add(self, time_us: int, header: bytes, packet: bytes, wire_bytes: int) -> None:
        size = _COOKED_BYTES + len(packet)
        self._room_bytes -= 16 + size
        if self._room_bytes < 0:
            self.ended_us = self.ended_us or time_us
            return
        if self._held_from_us is None:
            self._held_from_us = time_us
        self._held += _RECORD(*divmod(time_us, 1_000_000), size, _COOKED_BYTES + wire_bytes), header, packet

    def flush(self, now_us: int) -> None:
        data, self._held = b"".join(self._held), []
        held_from_us, self._held_from_us = self._held_from_us, None
        if not data:
            return
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                file.write(data)
            self._written_bytes += len(data)
        except OSError as error:
            self.error, self.ended_us, self._room_bytes = error, held_from_us or now_us, -1
            with contextlib.suppress(OSError), self._path.open("r+b") as file:
                file.truncate(self._written_bytes)  # so that it ends with a whole packet
