"""How Go judges a reply that matches its query."""

from __future__ import annotations

from typing import NamedTuple

from dnspath.resolver import message
from dnspath.resolver.machine import Outcome
from dnspath.resolver.message import AA, ADDRESS_SIZES, CNAME, NXDOMAIN, OPT, RA, MalformedError


class Verdict(NamedTuple):
    outcome: Outcome
    addresses: tuple[str, ...] = ()  # an ERROR has those that came before the flaw
    final: bool = False  # no other server is asked


_UNUSABLE = Verdict(Outcome.ERROR)


def _extension(data: bytes, qname: bytes, offset: int, before: int, additional: int) -> tuple[int, bool]:
    """The upper bits of the response code, and whether there is any additional record."""
    found = False
    try:
        for position, record in enumerate(message.read_records(data, offset, before + additional, qname)):
            found = position >= before
            if found and record.type == OPT:
                return (0 if record.ttl >> 16 & 255 else record.ttl >> 24 << 4), True
    except MalformedError:
        pass
    return 0, found


def judge(data: bytes, qtype: int) -> Verdict:
    _, flags, _, answers, authority, additional = message.read_header(data)
    qname, _, _, offset = message.first_question(data)
    upper_bits, has_additional = (
        _extension(data, qname, offset, answers + authority, additional) if additional else (0, 0)
    )
    rcode = upper_bits | flags & 15
    if rcode == NXDOMAIN:
        return Verdict(Outcome.NXDOMAIN, final=True)
    if rcode:
        return Verdict(message.outcome_without_records(rcode))
    if not (answers or has_additional or flags & (AA | RA)):
        return _UNUSABLE  # a lame referral
    found = False
    addresses: list[str] = []
    try:
        for record in message.read_records(data, offset, answers, qname):
            found = found or record.type == qtype
            # Go reads an address whatever length the record claims, and takes either family from either reply.
            size = ADDRESS_SIZES.get(record.type) if found and qtype in ADDRESS_SIZES else None
            if (record.start + size if size else record.end) > len(data):
                raise MalformedError
            if size:
                addresses.append(message.address_text(data[record.start : record.start + size]))
            elif found and record.type == CNAME:
                message.read_name(data, record.start)
    except MalformedError:
        return Verdict(Outcome.ERROR, tuple(addresses), final=found)
    return Verdict(Outcome.ANSWER if found else Outcome.NODATA, tuple(addresses), final=True)
