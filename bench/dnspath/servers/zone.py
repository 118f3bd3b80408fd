"""A zone's records, in the forms that the servers read."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import dns.name
import dns.rdata
import dns.rdataclass

from dnspath.scenario.workload import UNIQUE, UNIQUE_LENGTH

_BLANK = "=" * UNIQUE_LENGTH  # no host name holds it


def make_rdata(record_type: int | str, text: str) -> dns.rdata.Rdata:
    return dns.rdata.from_text(dns.rdataclass.IN, record_type, text)  # type: ignore[arg-type]


def name_as_hex(name: str) -> str:
    return dns.name.from_text(name.replace(UNIQUE, _BLANK) or ".").to_digestable().hex()


@dataclass
class Zone:
    """Names are absolute, in lower case and with no final dot, so the root is empty. They may hold `{unique}`."""

    origin: str
    ttl_s: int
    records: dict[str, list[dns.rdata.Rdata]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        suffix = f"{self.origin}." if self.origin else ""
        self.add(self.origin, make_rdata("SOA", f"ns.dns.{suffix} hostmaster.{suffix} 1 7200 1800 86400 {self.ttl_s}"))

    def add(self, name: str, rdata: dns.rdata.Rdata) -> None:
        if rdata not in self.records.setdefault(name, []):
            self.records[name].append(rdata)

    def to_text(self) -> str:
        return "".join(
            f"{name}. {self.ttl_s} IN {rdata.rdtype.name} {rdata}\n"
            for name, rdatas in self.records.items()
            for rdata in rdatas
        )

    def for_embedded(self) -> dict[str, Any]:
        records = [
            (name_as_hex(name), rdata.rdtype, rdata.to_digestable().hex())
            for name, rdatas in self.records.items()
            for rdata in rdatas
        ]
        return {"origin": name_as_hex(self.origin), "ttl_s": self.ttl_s, "blank": _BLANK, "records": records}
