"""Reading pcap and pcapng files as a stream of IP packets. scapy's readers are several times slower."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dnspath.errors import InputError
from dnspath.packets.copies import Place
from dnspath.packets.links import Unwrap, numbered_interface, unwrapper
from dnspath.packets.source import Source, open_source, why_not_a_capture

MAX_RECORD_BYTES = 16 << 20
_MAX_FRAME_BYTES = 1 << 20
_MAX_INTERFACES = 10_000
_LATEST_US = 1 << 56  # past the year 4000, a time is damage
# For each magic number: the size of a packet's record, and the fractions of a second in a microsecond.
_PCAP_KINDS = {0xA1B2C3D4: (16, 1), 0xA1B23C4D: (16, 1000), 0xA1B2CD34: (24, 1)}
_SECTION = b"\n\r\r\n"
_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _STATISTICS, _PACKET = 1, 2, 3, 5, 6
_NAME, _RESOLUTION, _OFFSET = 2, 9, 14  # an interface's options
_FLAGS = 2  # a packet's
_DROP_COUNTS = (5, 7)  # the statistics': by the interface, and by the system
_DIRECTIONS = ("", "in", "out", "")

Packet = tuple[int, bytes, Place | None]
"""The time in microseconds, the IP packet, and its place if the file spans interfaces."""


class _Damage(Exception):
    pass


@dataclass(slots=True)
class _Interface:
    name: str
    unwrap: Unwrap | None
    ticks_per_s: int
    offset_us: int


def _options(data: bytes, order: str) -> dict[int, bytes]:
    options, at = {}, 0
    while at + 4 <= len(data):
        code, size = struct.unpack_from(order + "HH", data, at)
        options[code] = data[at + 4 : at + 4 + size]
        at += 4 + (size + 3) // 4 * 4
    return options


class CaptureFile:
    """Iterate once; the attributes are then filled in. A file that ends badly gives what it holds, and says so."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.frames = 0
        self.first_us: int | None = None
        self.last_us: int | None = None
        self.dropped: int | None = None  # only pcapng records it
        self.ends_badly: str | None = None
        self.unknown_link_types: set[int] = set()

    def __iter__(self) -> Iterator[Packet]:
        with open_source(self.path) as source:
            data = source.extend(b"", 1024)
            try:
                yield from self._pcapng(source, data) if data.startswith(_SECTION) else self._pcap(source, data)
            except (_Damage, struct.error):
                self.ends_badly = "is damaged"
            if source.broken:
                self.ends_badly = self.ends_badly or "is cut off"

    def _pcap(self, source: Source, data: bytes) -> Iterator[Packet]:
        for order in "<>":
            if kind := _PCAP_KINDS.get(struct.unpack_from(order + "I", data.ljust(4))[0]):
                break
        else:
            reason = "is cut off or damaged at its start; copy it again" if source.broken else why_not_a_capture(data)
            raise InputError(f"{self.path} {reason}")
        if len(data) < 24:
            raise InputError(f"{self.path} ends inside its header; copy it again")
        link_type = struct.unpack_from(order + "I", data, 20)[0] & 0xFFFF
        unwrap = unwrapper(link_type)
        if unwrap is None:
            raise InputError(f"{self.path} has link type {link_type}, which cannot be read; capture with `-i any`")
        record_bytes, per_us = kind
        record, at, first_us, last_us = struct.Struct(order + "IIII").unpack_from, 24, _LATEST_US, 0
        while True:
            needed, have, frames = record_bytes, len(data), 0
            try:
                while at + record_bytes <= have:
                    seconds, fraction, size, wire_bytes = record(data, at)
                    if size > _MAX_FRAME_BYTES or not wire_bytes | size:
                        raise _Damage
                    end = at + record_bytes + size
                    if end > have:
                        needed = end - at
                        break
                    frames += 1
                    time_us = seconds * 1_000_000 + fraction // per_us
                    if time_us > last_us:
                        last_us = time_us
                    if time_us < first_us:
                        first_us = time_us
                    packet, place = unwrap(data[at + record_bytes : end])
                    at = end
                    if packet:
                        yield time_us, packet, place
            finally:
                if frames:
                    self.frames += frames
                    self.first_us, self.last_us = first_us, last_us
            data, at = source.extend(data[at:], needed), 0
            if len(data) < needed:
                self.ends_badly = "is cut off" if data else None
                return

    def _blocks(self, source: Source, data: bytes) -> Iterator[tuple[str, int, bytes]]:
        """The byte order, type and body of each."""
        at, order = 0, "<"
        head = struct.Struct("<II").unpack_from
        while True:
            if at + 12 > len(data):
                data, at = source.extend(data[at:], 12), 0
                if len(data) < 12:
                    self.ends_badly = "is cut off" if data else None
                    return
            if data.startswith(_SECTION, at):
                order = _BYTE_ORDERS.get(data[at + 8 : at + 12], "")
                if not order:
                    raise _Damage
                head = struct.Struct(order + "II").unpack_from
            kind, size = head(data, at)
            if size % 4 or not 12 <= size <= MAX_RECORD_BYTES:
                raise _Damage
            if at + size > len(data):
                data, at = source.extend(data[at:], size), 0
                if len(data) < size:
                    self.ends_badly = "is cut off"
                    return
            if data[at + size - 4 : at + size] != data[at + 4 : at + 8]:
                raise _Damage
            yield order, kind, data[at + 8 : at + size - 4]
            at += size

    def _pcapng(self, source: Source, data: bytes) -> Iterator[Packet]:
        interfaces: list[_Interface] = []
        drops: dict[int, int] = {}  # by interface, in this section; each figure is a running total
        earlier_drops = time_us = 0
        for order, kind, body in self._blocks(source, data):
            if kind in (_PACKET, _OLD_PACKET):
                number, high, low, size = struct.unpack_from(order + ("IIII" if kind == _PACKET else "H2xIII"), body)
                if number >= len(interfaces) or 20 + size > len(body):
                    raise _Damage
                interface, frame = interfaces[number], body[20 : 20 + size]
                time_us = (high << 32 | low) * 1_000_000 // interface.ticks_per_s + interface.offset_us
                options = body[20 + (size + 3) // 4 * 4 :]
            elif kind == _SIMPLE_PACKET and interfaces:  # it has no time, so it takes the previous packet's
                interface, frame, options = interfaces[0], body[4 : 4 + struct.unpack_from(order + "I", body)[0]], b""
            else:
                if kind == _INTERFACE:
                    interfaces.append(self._interface(body, order, len(interfaces)))
                elif kind == _STATISTICS:
                    found = _options(body[12:], order)
                    if counts := [struct.unpack(order + "Q", found[code])[0] for code in _DROP_COUNTS if code in found]:
                        drops[struct.unpack_from(order + "I", body)[0]] = sum(counts)
                        self.dropped = earlier_drops + sum(drops.values())
                elif kind == int.from_bytes(_SECTION):
                    interfaces, drops, earlier_drops = [], {}, self.dropped or 0
                continue
            if not 0 <= time_us < _LATEST_US:
                raise _Damage
            self.frames += 1
            if self.last_us is None or time_us > self.last_us:
                self.last_us = time_us
            if self.first_us is None or time_us < self.first_us:
                self.first_us = time_us
            packet, place = interface.unwrap(frame) if interface.unwrap else (b"", None)
            if packet:
                yield time_us, packet, _place(interface, place, options, order) if len(interfaces) > 1 else place

    def _interface(self, body: bytes, order: str, number: int) -> _Interface:
        if number >= _MAX_INTERFACES:
            raise _Damage
        link_type, options = struct.unpack_from(order + "H", body)[0], _options(body[8:], order)
        unwrap = unwrapper(link_type)
        if unwrap is None:
            self.unknown_link_types.add(link_type)
        resolution = (options.get(_RESOLUTION) or b"\6")[0]
        return _Interface(
            options.get(_NAME, b"").rstrip(b"\0").decode(errors="replace")[:64] or numbered_interface(number),
            unwrap,
            2 ** (resolution & 0x7F) if resolution & 0x80 else 10**resolution,
            struct.unpack(order + "q", options.get(_OFFSET, bytes(8)))[0] * 1_000_000,
        )


def _place(interface: _Interface, cooked: Place | None, options: bytes, order: str) -> Place:
    if cooked:
        return cooked._replace(link_address=interface.name.encode() + cooked.link_address)
    flags = _options(options, order).get(_FLAGS) if options else None
    return Place(interface.name, _DIRECTIONS[struct.unpack(order + "I", flags)[0] & 3] if flags else "")
