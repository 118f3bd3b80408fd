"""From any one IP packet to DNS messages. Reads the headers itself: scapy dissects some 6,000 packets a second."""

from __future__ import annotations

import struct
from collections.abc import Collection, Hashable
from typing import Protocol

from dnspath.packets.copies import Copies, Place, Trail
from dnspath.packets.exchange import Kin
from dnspath.packets.fragments import Fragments
from dnspath.packets.links import IP_TYPES, ethernet_payload
from dnspath.packets.streams import ACK, Streams
from dnspath.packets.text import TCP_MARK, address_text

DNS_PORT = 53
VXLAN_PORTS = (4789, 8472)  # the standard's, and Linux's own, which flannel and Cilium use
GENEVE_PORT = 6081
ICMP, IP_IN_IP, TCP, UDP, IPV6_IN_IP, FRAGMENT, GRE, ICMPV6 = 1, 4, 6, 17, 41, 44, 47, 58
GRE_OPTIONS = (0x8000, 0x2000, 0x1000)  # the flags for a checksum, a key and a sequence number, each of four bytes
GRE_ETHERNET = 0x6558
MAX_TUNNELS = 3
_OPTION_HEADERS = (0, 43, 60)
_ID_AND_FLAGS_BYTES = 4

_IPV4 = struct.Struct("!BxHHHxB2x4s4s").unpack_from
_IPV6 = struct.Struct("!IHBx16s16s").unpack_from
_IPV6_FRAGMENT = struct.Struct("!BxHI").unpack_from
_PORTS = struct.Struct("!HH").unpack_from
_TCP = struct.Struct("!HHIIBB").unpack_from

_ICMP_REASONS = {
    ICMP: {3: {0: "network", 1: "host", 2: "protocol", 3: "port"}, 11: {}},
    ICMPV6: {1: {0: "network", 3: "host", 4: "port"}, 3: {}},
}


class Sink(Protocol):
    """`client` is an endpoint as `text.split_endpoint` reads it. A true result means that the packet matters."""

    def query(
        self, now_us: int, client: bytes, server: bytes, message: bytes, trail: Trail | None, kin: Kin | None
    ) -> bool: ...

    def reply(self, now_us: int, client: bytes, server: bytes, message: bytes) -> bool: ...

    def refusal(self, now_us: int, client: bytes, server: bytes, quoted: bytes, is_reply: bool, reason: str) -> bool:
        """An ICMP error about a query or a reply, of which it may quote nothing."""

    def repeated_segment(self, now_us: int) -> None: ...


class Decoder:
    def __init__(self, sink: Sink, ports: Collection[int] = (DNS_PORT,), *, only_known_tcp: bool = False) -> None:
        self._sink = sink
        self._ports = frozenset(ports)
        self._only_known_tcp = only_known_tcp  # ignore a server's segments unless the client's were seen
        self._fragments = Fragments()
        self._tunnels = 0
        self.streams = Streams()
        self.copies = Copies()
        self.ident = 0  # the latest packet's IPv4 id or IPv6 flow label, which NAT leaves alone
        self.was_copy = False  # whether the latest datagram had been seen on another interface
        self.unreadable = 0  # packets on a DNS port that were cut too short to read
        self.unfinished = 0  # datagrams on a DNS port that lack a fragment
        self.strange_gre = 0  # packets that carry neither IP nor Ethernet

    def feed(self, now_us: int, packet: bytes, place: Place | None = None) -> bool:
        """Takes one IP packet, and says whether it matters. Give `place` if it may be seen on other interfaces too."""
        try:
            if packet[0] >> 4 == 4:
                first, end, self.ident, fragment, protocol, source, destination = _IPV4(packet)
                at = (first & 15) * 4
                end = end or len(packet)  # segmentation offload may leave the length unset
                if fragment & 0x3FFF:
                    piece = self.ident, (fragment & 0x1FFF) * 8, not fragment & 0x2000
                    return self._fragment(now_us, packet[at:end], end - at, protocol, source, destination, place, piece)
            elif packet[0] >> 4 == 6:
                first, size, protocol, source, destination = _IPV6(packet)
                self.ident, at, end = first & 0xFFFFF, 40, 40 + size if size else len(packet)
                while protocol in _OPTION_HEADERS:
                    protocol, at = packet[at], at + 8 + 8 * packet[at + 1]
                if protocol == FRAGMENT:
                    protocol, fragment, number = _IPV6_FRAGMENT(packet, at)
                    piece, at = (number, fragment & 0xFFF8, not fragment & 1), at + 8
                    return self._fragment(now_us, packet[at:end], end - at, protocol, source, destination, place, piece)
            else:
                return False
            if protocol == UDP:
                return self._udp(now_us, packet, at, end, source, destination, place)
            return self._other(now_us, packet[at:end], end - at, protocol, source, destination, place)
        except (struct.error, IndexError):  # it ends inside a header
            return False

    def _udp(
        self, now_us: int, packet: bytes, at: int, end: int, source: bytes, destination: bytes, place: Place | None
    ) -> bool:
        source_port, destination_port = _PORTS(packet, at)
        message = packet[at + 8 : end]
        if destination_port not in self._ports and source_port not in self._ports:
            if destination_port in VXLAN_PORTS:
                return self._tunnel(now_us, ethernet_payload(message[8:]), place)
            if destination_port == GENEVE_PORT:
                return self._tunnel(now_us, ethernet_payload(message[8 + 4 * (message[0] & 63) :]), place)
            return False
        if len(message) < _ID_AND_FLAGS_BYTES:
            self.unreadable += end > len(packet)
            return False
        if end - at < 20:  # too small for a DNS header, so no resolver would take it
            return False
        if message[2] & 0x80:
            client = destination + packet[at + 2 : at + 4]
            return source_port in self._ports and self.datagram(now_us, client, source, message, place)
        client = source + packet[at : at + 2]
        return destination_port in self._ports and self.datagram(now_us, client, destination, message, place)

    def datagram(
        self, now_us: int, client: bytes, server: bytes, message: bytes, place: Place | None, kin: Kin | None = None
    ) -> bool:
        """Takes one DNS message that came by UDP, in the packet that `ident` is of."""
        is_reply, trail, self.was_copy = message[2] >= 0x80, None, False
        if place:
            flow = client + server + message[:2]
            trail, is_first = self.copies.see((self.ident, message[:48]), flow, server, is_reply, place, now_us)
            if not is_first:
                self.was_copy = True
                return trail.matters
        if is_reply:
            matters = self._sink.reply(now_us, client, server, message)
        else:
            matters = self._sink.query(now_us, client, server, message, trail, kin)
        if trail:
            trail.matters = matters
        return matters

    def _other(
        self, now_us: int, data: bytes, size: int, protocol: int, source: bytes, destination: bytes, place: Place | None
    ) -> bool:
        if protocol == TCP:
            return self._tcp(now_us, data, size, source, destination, place)
        if protocol in (IP_IN_IP, IPV6_IN_IP):
            return self._tunnel(now_us, data, place)
        if protocol == GRE:
            return self._gre(now_us, data, place)
        if protocol in _ICMP_REASONS:
            return self._icmp(now_us, data, protocol, source)
        return False

    def _gre(self, now_us: int, data: bytes, place: Place | None) -> bool:
        flags, carried = _PORTS(data)
        if flags & ~sum(GRE_OPTIONS) or carried not in (*IP_TYPES, GRE_ETHERNET):
            self.strange_gre += 1
            return False
        inner = data[4 + 4 * flags.bit_count() :]
        return self._tunnel(now_us, ethernet_payload(inner) if carried == GRE_ETHERNET else inner, place)

    def _tunnel(self, now_us: int, packet: bytes, place: Place | None) -> bool:
        if self._tunnels >= MAX_TUNNELS:
            return False
        self._tunnels += 1
        try:
            return self.feed(now_us, packet, place)
        finally:
            self._tunnels -= 1

    def _fragment(
        self,
        now_us: int,
        data: bytes,
        size: int,
        protocol: int,
        source: bytes,
        destination: bytes,
        place: Place | None,
        piece: tuple[int, int, bool],
    ) -> bool:
        if protocol not in (UDP, TCP, IP_IN_IP, IPV6_IN_IP, GRE) or size <= 0:
            return False
        number, offset, last = piece
        key = source, destination, protocol, number, place
        was_awaited = self._starts_as_dns(key)
        whole = self._fragments.add(key, now_us, offset, size, data, last=last)
        is_awaited = self._starts_as_dns(key)
        self.unfinished += is_awaited - was_awaited
        if whole is None:
            return is_awaited
        if protocol == UDP:
            return self._udp(now_us, whole[0], 0, whole[1], source, destination, place)
        return self._other(now_us, *whole, protocol, source, destination, place)

    def _starts_as_dns(self, datagram: Hashable) -> bool:
        return not self._ports.isdisjoint(_PORTS(self._fragments.head(datagram).ljust(4, b"\0")))

    def _tcp(self, now_us: int, data: bytes, size: int, source: bytes, destination: bytes, place: Place | None) -> bool:
        source_port, destination_port = _PORTS(data)
        to_server = destination_port in self._ports
        if not to_server and source_port not in self._ports:
            return False
        if len(data) < 14:
            self.unreadable += size > len(data)
            return False
        if to_server:
            client, server = source + data[:2] + TCP_MARK, destination
        else:
            client, server = destination + data[2:4] + TCP_MARK, source
        if not place:
            return self._segment(now_us, client, server, to_server, data, size)
        fingerprint = self.ident, data[4:16] + (2 * size + to_server).to_bytes(4)
        trail, is_first = self.copies.see(fingerprint, client + server, server, not to_server, place, now_us)
        if is_first:
            trail.matters = self._segment(now_us, client, server, to_server, data, size)
        return trail.matters

    def _segment(self, now_us: int, client: bytes, server: bytes, to_server: bool, data: bytes, size: int) -> bool:
        _, _, sequence, acknowledged, words, flags = _TCP(data)
        connection, at = client + server, (words >> 4) * 4
        if self._only_known_tcp and not to_server and not self.streams.knows(connection):
            return False
        self.unreadable += size > at and len(data) < min(size, at + 2 + _ID_AND_FLAGS_BYTES)
        if flags & ACK:
            for message in self.streams.acknowledge(connection, to_server, acknowledged):
                self._tcp_message(now_us, client, server, message, not to_server)
        messages = self.streams.add(connection, to_server, sequence, flags, data[at:], size - at)
        wanted = [self._tcp_message(now_us, client, server, message, to_server) for message in messages]
        if self.streams.repeated:
            self._sink.repeated_segment(now_us)
        return any(wanted) or not wanted

    def _tcp_message(self, now_us: int, client: bytes, server: bytes, message: bytes, to_server: bool) -> bool:
        if len(message) < _ID_AND_FLAGS_BYTES or to_server == bool(message[2] & 0x80):
            return True
        if to_server:
            return self._sink.query(now_us, client, server, message, None, None)
        return self._sink.reply(now_us, client, server, message)

    def _icmp(self, now_us: int, data: bytes, protocol: int, sender: bytes) -> bool:
        kind, code, quoted = data[0], data[1], data[8:]
        reasons = _ICMP_REASONS[protocol].get(kind)
        if reasons is None:
            return False
        if protocol == ICMP:
            first, _, _, fragment, carried, source, destination = _IPV4(quoted)
            at = (first & 15) * 4
        else:
            _, _, carried, source, destination = _IPV6(quoted)
            at, fragment = 40, 0
        if carried != UDP or fragment & 0x1FFF:
            return False
        if not reasons:
            what = "time exceeded"
        elif code in reasons:
            what = f"{reasons[code]} unreachable"
        else:
            what = f"destination unreachable (code {code})"
        reason = f"ICMP {what} from {address_text(sender)}"
        source_port, destination_port = _PORTS(quoted, at)
        message = quoted[at + 8 :]
        if destination_port in self._ports:
            return self._sink.refusal(now_us, source + quoted[at : at + 2], destination, message, False, reason)
        if source_port in self._ports:
            return self._sink.refusal(now_us, destination + quoted[at + 2 : at + 4], source, message, True, reason)
        return False
