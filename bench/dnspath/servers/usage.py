"""What /proc says about a server: its processor time, its memory, and what its listening sockets dropped."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import struct
from collections.abc import Sequence
from pathlib import Path


def descendants(pid: int) -> list[int]:
    found = [pid]
    for member in found:
        with contextlib.suppress(OSError):
            for children in Path(f"/proc/{member}/task").glob("*/children"):
                found += map(int, children.read_text().split())
    return found[1:]


def read_usage(pid: int) -> dict[str, float]:
    """For the process and all below it, since a user's command may be a wrapper. Empty once it has gone."""
    cpu_ticks = resident_pages = 0
    for member in (pid, *descendants(pid)):
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{member}/stat").read_bytes().rpartition(b")")[2].split()
            cpu_ticks += sum(map(int, fields[11:15]))  # its own, and its finished children's
            resident_pages += int(fields[21])
    if not resident_pages:
        return {}
    resident_mb = resident_pages * os.sysconf("SC_PAGE_SIZE") / 2**20
    return {"cpu_s": cpu_ticks / os.sysconf("SC_CLK_TCK"), "rss_mb": round(resident_mb, 1)}


def _as_listed(address: str) -> str:
    packed = ipaddress.ip_address(address).packed
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed)) + ":0035"


def read_socket_drops(pid: int, addresses: Sequence[str]) -> int | None:
    """Queries that reached its port 53 and found the receive buffer full."""
    listening = set(map(_as_listed, [*addresses, "0.0.0.0", "::"]))
    drops = []
    for table in ("udp", "udp6"):
        with contextlib.suppress(OSError):
            rows = map(str.split, Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:])
            drops += [int(row[-1]) for row in rows if row[1] in listening]
    return sum(drops) if drops else None
