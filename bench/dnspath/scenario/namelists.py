"""Name lists as people have them: one name a line, dnsperf data files, and CoreDNS or dnsmasq query logs."""

from __future__ import annotations

import ipaddress
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import dns.rdatatype
from pydantic import ValidationError

from dnspath.errors import InputError
from dnspath.scenario import querylogs
from dnspath.scenario.workload import MAX_NAMES, Name
from dnspath.textfile import read_text

MAX_FILE_BYTES = 64 * 1024 * 1024

_COMMENT = re.compile(r"(?:^|\s)[#;].*")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")  # as log viewers write it
_FIELD = re.compile(r"""[^\s,;"']+""")
_PASTED = {"\xa0": " ", "\u201c": '"', "\u201d": '"', "\u2013": "-", "\u2014": "-"}  # from a chat or a wiki
_FORMATS = "give one name a line, a dnsperf file (name and type), or a CoreDNS or dnsmasq query log"
_NO_QUERIES = (
    "is a server's log with no clients' queries; add `log` to the Corefile, in its default format, "
    "or start dnsmasq with --log-queries"
)
_START_CHARACTERS = 64 * 1024


class NameList(NamedTuple):
    names: tuple[Name, ...]
    notes: tuple[str, ...]  # what was made of the file, for its user


def read_names(path: Path | str) -> NameList:
    path = Path(path)
    text = _COLOUR.sub("", read_text(path, what="a name list", limit_bytes=MAX_FILE_BYTES))
    for pasted, plain in _PASTED.items():
        text = text.replace(pasted, plain)
    is_log = querylogs.is_query_log(text) or querylogs.is_server_log(_COMMENT.sub("", text[:_START_CHARACTERS]))
    names = _from_log(path, text) if is_log else _from_list(path, text)
    if not names.names:
        raise InputError(f"{path}: {_NO_QUERIES}" if is_log else f"{path}: holds no names; {_FORMATS}")
    return names


def _from_list(path: Path, text: str) -> NameList:
    """A name that is listed several times is looked up that much more often."""
    first_lines: dict[tuple[str, str], tuple[int, str]] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for number, line in enumerate(text.split("\n"), 1):
        fields = _FIELD.findall(_COMMENT.sub("", line))
        if not fields:
            continue
        name, kind = fields[0], fields[1].upper() if len(fields) > 1 else ""
        if kind:
            name = name.removesuffix(".") + "."
        key = (name.lower(), kind)
        counts[key] += 1
        if key not in first_lines:
            first_lines[key] = (number, name)
            if kind and not _is_type(kind):
                raise InputError(f"{path}, line {number}: {fields[1][:40]!r} is not a record type; {_FORMATS}")
            if len(first_lines) > MAX_NAMES:
                raise InputError(f"{path}, line {number}: over {MAX_NAMES:,} different names, the limit; list fewer")
    names = tuple(
        _listed_name(f"{path}, line {number}", name, key[1], counts[key]) for key, (number, name) in first_lines.items()
    )
    typed = sum(bool(kind) for _, kind in counts)
    note = f"{path}: {typed:,} names have a type, so as in dnsperf each is one query, with no search list"
    return NameList(names, (note,) if typed else ())


def _is_type(text: str) -> bool:
    try:
        return bool(dns.rdatatype.from_text(text))
    except (dns.rdatatype.UnknownRdatatype, ValueError):
        return False


def _listed_name(place: str, name: str, kind: str, count: int) -> Name:
    if _is_address(name):
        raise InputError(f"{place}: {name} is an address, which needs no lookup; list names, and only names")
    typed = {"types": kind, "class": "listed"} if kind else {}
    try:
        return Name.model_validate({"name": name, "weight": count, **typed})
    except ValidationError as error:
        raise InputError(f"{place}: {error.errors()[0]['msg'].removeprefix('Value error, ')[:300]}") from None


def _is_address(text: str) -> bool:
    try:
        return (text[0].isdigit() or ":" in text) and bool(ipaddress.ip_address(text))
    except ValueError:
        return False


def _from_log(path: Path, text: str) -> NameList:
    log = querylogs.read_log(text)
    lookups = querylogs.fold(log)
    names, unusable = [], 0
    for lookup, count in lookups.most_common(MAX_NAMES):
        # A log does not show the addresses, nor always the outcome, so only timeouts and server errors fail.
        entry = {"name": lookup.name, "types": lookup.types, "class": "listed", "weight": count}
        try:
            names.append(Name.model_validate(entry))
        except ValidationError:
            unusable += count
    notes = [
        f"{path}: {log.queries.total():,} logged queries were {lookups.total():,} lookups of {len(lookups):,} names"
    ]
    if unusable:
        notes.append(f"{path}: left out {unusable:,} lookups of names or types that an application could not ask for")
    if len(lookups) > MAX_NAMES:
        notes.append(f"{path}: kept the {MAX_NAMES:,} most frequent names")
    return NameList(tuple(names), tuple(notes))
