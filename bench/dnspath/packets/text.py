"""Addresses and questions, from their bytes on the wire to the text that people and tables use."""

from __future__ import annotations

import socket
from collections.abc import Container
from functools import lru_cache

import dns.exception
import dns.name
import dns.rdatatype

DNS_HEADER_BYTES = 12
LONGEST_QUESTION_END = DNS_HEADER_BYTES + 255 + 4
TCP_MARK = b"T"  # an endpoint is an address, a port, and for TCP this


def address_text(address: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(address) == 4 else socket.AF_INET6, address)


def address_bytes(address: str) -> bytes:
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address.partition("%")[0])


def is_own_address(address: str, addresses: Container[str]) -> bool:
    return address in addresses or address.startswith("127.")


def split_endpoint(endpoint: bytes) -> tuple[bytes, int, str]:
    """The address, the port and the transport."""
    size = 4 if len(endpoint) < 16 else 16
    return endpoint[:size], int.from_bytes(endpoint[size : size + 2]), "tcp" if len(endpoint) % 2 else "udp"


def question_of(message: bytes) -> bytes:
    """The name, type and class, or as much of them as was captured."""
    at = DNS_HEADER_BYTES
    try:
        while 0 < (size := message[at]) < 64:
            at += 1 + size
    except IndexError:
        pass
    return message[DNS_HEADER_BYTES : min(at + 5, LONGEST_QUESTION_END)]


@lru_cache(maxsize=4096)
def question_text(question: bytes) -> tuple[str, str | None]:
    """The name with no final dot, and the type. A name that was cut short ends in an ellipsis."""
    labels, at, end = [], 0, len(question)
    while at < end and 0 < (size := question[at]) < 64:
        labels.append(question[at + 1 : at + 1 + size])
        at += 1 + size
    if b"".join(labels).replace(b"-", b"").replace(b"_", b"").isalnum():
        name = b".".join(labels).decode()
    else:
        try:
            name = dns.name.Name([*filter(None, labels), b""]).to_text(omit_final_dot=True)
        except dns.exception.DNSException:
            name = "?"
    if question[at : at + 1] != b"\0":
        return name.rstrip(".") + "...", None
    if len(question) < at + 3:
        return name, None
    return name, _type_text(question[at + 1 : at + 3])


@lru_cache
def _type_text(qtype: bytes) -> str:
    return dns.rdatatype.to_text(dns.rdatatype.RdataType.make(int.from_bytes(qtype)))
