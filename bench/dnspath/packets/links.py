"""Link layers: where in a frame the IP packet starts, and where the frame was seen."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from dnspath.packets.copies import Place
from dnspath.packets.frames import Column, among, mix, numbers

ETHERNET, COOKED, COOKED_V2 = 1, 113, 276
PACKET_OUTGOING = 4
IP_TYPES = (0x0800, 0x86DD)
_VLAN_TYPES = (0x8100, 0x88A8, 0x9100)
_MAX_VLAN_TAGS = 4
_MAX_PLACES = 100_000
_TYPE_AND_PAYLOAD_AT = {ETHERNET: (12, 14), COOKED: (14, 16), COOKED_V2: (0, 20)}
_HEADER_BYTES = {0: 4, 108: 4, 12: 0, 14: 0, 101: 0, 228: 0, 229: 0}  # BSD loopback and raw IP


def direction_of(packet_type: int) -> str:
    return "out" if packet_type == PACKET_OUTGOING else "in"


def numbered_interface(index: int) -> str:
    return f"interface {index}"


def ethernet_payload(frame: bytes) -> bytes:
    """The IP packet in a tunnel's frame, or nothing."""
    at = 12
    while int.from_bytes(frame[at : at + 2]) in _VLAN_TYPES:
        at += 4
    return frame[at + 2 :] if int.from_bytes(frame[at : at + 2]) in IP_TYPES else b""


def is_readable(link_type: int) -> bool:
    return link_type in _TYPE_AND_PAYLOAD_AT or link_type in _HEADER_BYTES or _scapy_layer(link_type) is not None


def ip_starts(link_type: int, data: bytes, start: Column, end: Column) -> Column:
    """For a frame that holds no IP packet, its end."""
    if link_type in _HEADER_BYTES:
        return np.asarray(np.minimum(start + _HEADER_BYTES[link_type], end))
    if link_type not in _TYPE_AND_PAYLOAD_AT:
        spans = zip(start.tolist(), end.tolist(), strict=True)
        starts = [first + _dissect(link_type, data[first:last]) for first, last in spans]
        gc.collect(0)  # scapy's packets are cycles, and `dnspath pcap` turns the collector off
        return np.array(starts, np.int64)
    type_at, payload_at = _TYPE_AND_PAYLOAD_AT[link_type]
    kind, at = numbers(data, start + type_at, ">u2"), start + payload_at
    for _ in range(_MAX_VLAN_TAGS):
        tagged = among(kind, _VLAN_TYPES)
        if not tagged.any():
            break
        kind, at = np.where(tagged, numbers(data, at + 2, ">u2"), kind), at + 4 * tagged
    return np.where(among(kind, IP_TYPES), np.minimum(at, end), end)


class Places:
    """Numbers the places of one capture. Number 0 is for a packet that cannot be seen twice."""

    def __init__(self) -> None:
        self.all: list[Place | None] = [None]
        self._numbers: dict[Place | None, int] = {None: 0}

    def number(self, keys: Column, describe: Callable[[int], Place | None]) -> Column:
        """Rows with equal keys share a place, which `describe` reads from one of those rows."""
        _, examples, kinds = np.unique(keys, return_index=True, return_inverse=True)
        found = []
        for place in map(describe, examples.tolist()):
            if place not in self._numbers and len(self.all) < _MAX_PLACES:
                self._numbers[place] = len(self.all)
                self.all.append(place)
            found.append(self._numbers.get(place, 0))
        return np.array(found, np.int64)[kinds]

    def of_cooked(self, link_type: int, data: bytes, start: Column, source: bytes = b"") -> Column:
        """`source` tells apart the captures that one file has merged."""

        def unnamed(row: int) -> Place:
            header = data[start[row] : start[row] + 14]
            address = header[6 : 6 + int.from_bytes(header[4:6])]
            return Place(None, direction_of(int.from_bytes(header[:2])), source + header[:2] + address)

        def numbered(row: int) -> Place:
            header = data[start[row] : start[row] + 12]
            return Place(numbered_interface(int.from_bytes(header[4:8])), direction_of(header[10]), source)

        if link_type == COOKED:
            return self.number(mix(numbers(data, start, ">u8"), numbers(data, start + 8, ">u4")), unnamed)
        return self.number(numbers(data, start + 4, ">u8") >> np.uint64(8), numbered)


@lru_cache
def _scapy_layer(link_type: int) -> Any:
    """scapy is slow, but it knows PPP, 802.11 and many more."""
    import importlib
    import logging

    logging.getLogger("scapy").setLevel(logging.CRITICAL)
    for module in ("inet", "inet6", "ppp", "dot11", "pflog"):
        importlib.import_module(f"scapy.layers.{module}")
    from scapy.config import conf

    return conf.l2types.num2layer.get(link_type)


def _dissect(link_type: int, frame: bytes) -> int:
    try:
        packet = _scapy_layer(link_type)(frame)
        inner = packet.getlayer("IP") or packet.getlayer("IPv6")
        return frame.index(inner.original)
    except Exception:  # no IP inside, or a damaged frame, on which scapy raises anything
        return len(frame)
