"""Link layers: taking the IP packet out of a frame, and reading where it was seen."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from dnspath.packets.copies import Place

ETHERNET, COOKED, COOKED_V2 = 1, 113, 276
PACKET_OUTGOING = 4
_IP_TYPES = (b"\x08\x00", b"\x86\xdd")
_VLAN_TYPES = (b"\x81\x00", b"\x88\xa8", b"\x91\x00")
_HEADER_BYTES = {0: 4, 108: 4, 12: 0, 14: 0, 101: 0, 228: 0, 229: 0}  # BSD loopback and raw IP

Unwrap = Callable[[bytes], tuple[bytes, Place | None]]
"""Gives a frame's IP packet, empty if it holds none, and its place if the link layer spans interfaces."""


def _payload(frame: bytes, kind: bytes, at: int) -> bytes:
    while kind not in _IP_TYPES:
        if kind not in _VLAN_TYPES:
            return b""
        kind, at = frame[at + 2 : at + 4], at + 4
    return frame[at:]


def ethernet_payload(frame: bytes) -> bytes:
    return _payload(frame, frame[12:14], 14)


def direction_of(packet_type: int) -> str:
    return "out" if packet_type == PACKET_OUTGOING else "in"


@lru_cache(maxsize=4096)
def _cooked_place(header: bytes) -> Place:
    return Place(None, direction_of(int.from_bytes(header[:2])), header[6 : 6 + int.from_bytes(header[4:6])])


@lru_cache(maxsize=4096)
def _cooked_v2_place(header: bytes) -> Place:
    return Place(numbered_interface(int.from_bytes(header[:4])), direction_of(int.from_bytes(header[6:])))


def numbered_interface(index: int) -> str:
    return f"interface {index}"


def _by_scapy(link_type: int) -> Unwrap | None:
    """Slow, but it knows PPP, 802.11, NFLOG and many more."""
    import logging

    logging.getLogger("scapy").setLevel(logging.CRITICAL)
    import scapy.layers.all  # noqa: F401  (fills conf.l2types)
    from scapy.config import conf
    from scapy.layers.inet import IP
    from scapy.layers.inet6 import IPv6

    layer = conf.l2types.num2layer.get(link_type)
    if layer is None:
        return None

    def unwrap(frame: bytes) -> tuple[bytes, None]:
        try:
            packet = layer(frame)
        except Exception:  # scapy raises anything on a damaged frame
            return b"", None
        inner = packet.getlayer(IP) or packet.getlayer(IPv6)
        return (inner.original if inner else b""), None

    return unwrap


@lru_cache
def unwrapper(link_type: int) -> Unwrap | None:
    """None for a link type that nothing here can read."""
    if link_type == ETHERNET:
        return lambda frame: (_payload(frame, frame[12:14], 14), None)
    if link_type == COOKED:
        return lambda frame: (_payload(frame, frame[14:16], 16), _cooked_place(frame[:14]))
    if link_type == COOKED_V2:
        return lambda frame: (_payload(frame, frame[:2], 20), _cooked_v2_place(frame[4:11]))
    if link_type in _HEADER_BYTES:
        size = _HEADER_BYTES[link_type]
        return lambda frame: (frame[size:], None)
    return _by_scapy(link_type)
