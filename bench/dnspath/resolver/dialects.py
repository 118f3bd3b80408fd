"""Each resolver's own reading of resolv.conf, quirks included."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from dnspath.resolver.config import MAX_NAMESERVERS, ResolverConfig, parse_address, parse_c_address

DEFAULTS = {"ndots": 1, "timeout": 5, "attempts": 2}
GLIBC_LIMITS = {"ndots": 15, "timeout": 30, "attempts": 5}
MUSL_LIMITS = {"ndots": 15, "timeout": 60, "attempts": 10}
MUSL_LINE_LIMIT = 254  # characters before the newline
_GO_LINE_LIMIT = 65535
_GO_LARGEST_NUMBER = 0xFFFFFF

# Each spelling, and the flag that it sets. glibc takes the first that a word starts with.
GLIBC_FLAGS = {
    "rotate": "rotate",
    "edns0": "edns0",
    "single-request-reopen": "single-request-reopen",
    "single-request": "single-request",
    "no_tld_query": "no-tld-query",
    "no-tld-query": "no-tld-query",
    "no-reload": "no-reload",
    "use-vc": "use-vc",
    "trust-ad": "trust-ad",
    "no-aaaa": "no-aaaa",
}
GO_FLAGS = {
    "rotate": "rotate",
    "edns0": "edns0",
    "single-request": "single-request",
    "single-request-reopen": "single-request",
    "use-vc": "use-vc",
    "usevc": "use-vc",
    "tcp": "use-vc",
    "trust-ad": "trust-ad",
    "no-reload": "no-reload",
}

_GLIBC_WORD = re.compile(r"[^ \t]+")
_GLIBC_LINE = re.compile(r"(nameserver|search|domain|options)[ \t]+([^\0]*)")
_ATOI = re.compile(r"[ \t\n\v\f\r]*([-+]?)0*([0-9]{0,20})")
_MUSL_LINE = re.compile(r"(nameserver|search|domain|options)(?:[ \t\v\f\r\n])(.*)", re.DOTALL)
_MUSL_WORD = re.compile(r"[^ \t\v\f\r\n]+")
_GO_WORD = re.compile(r"[^ \t\r]+")


def _finish(
    servers: list[str | None], fallback: tuple[str, ...], search: list[str], numbers: dict[str, int], flags: set[str]
) -> ResolverConfig:
    named = tuple(filter(None, servers))[:MAX_NAMESERVERS]
    return ResolverConfig(
        nameservers=named or fallback,
        search=tuple(search),
        ndots=numbers["ndots"],
        timeout_s=numbers["timeout"],
        attempts=numbers["attempts"],
        flags=frozenset(flags),
        falls_back=not named,
    )


def _atoi(text: str, start: int) -> int:
    match = _ATOI.match(text, start)
    assert match
    as_long = max(-(2**63), min(2**63 - 1, int(match[1] + (match[2] or "0"))))
    return (as_long + 2**31) % 2**32 - 2**31


def _read_glibc_options(text: str, numbers: dict[str, int], flags: set[str]) -> None:
    for word in _GLIBC_WORD.finditer(text):
        name, colon, _ = word[0].partition(":")
        if colon and name in GLIBC_LIMITS:
            numbers[name] = min(_atoi(text, word.start() + len(name) + 1), GLIBC_LIMITS[name])
        elif spelling := next(filter(word[0].startswith, GLIBC_FLAGS), None):
            flags.add(GLIBC_FLAGS[spelling])


def read_glibc(text: str, hostname: str, environ: Mapping[str, str]) -> ResolverConfig:
    servers: list[str | None] = []
    search: list[str] = []
    numbers, flags = dict(DEFAULTS), set[str]()
    for line in text.split("\n"):
        match = _GLIBC_LINE.match(line)
        if not match or not (words := _GLIBC_WORD.findall(match[2])):
            continue
        if match[1] == "nameserver":
            servers.append(parse_c_address(words[0]))
        elif match[1] == "options":
            _read_glibc_options(match[2], numbers, flags)
        else:
            search = words if match[1] == "search" else words[:1]
    if "LOCALDOMAIN" in environ:
        first, *others = re.split(r"[ \t]", environ["LOCALDOMAIN"].partition("\n")[0])
        search = [first, *filter(None, others)]  # an empty first name is the root
    if not search and "." in hostname:
        search = [hostname.partition(".")[2]]
    _read_glibc_options(environ.get("RES_OPTIONS", ""), numbers, flags)
    numbers["ndots"] %= 16  # a four-bit field
    numbers["timeout"] = max(numbers["timeout"], 1)
    numbers["attempts"] = max(numbers["attempts"], 0)
    return _finish(servers, ("127.0.0.1",), search, numbers, flags)


def _musl_lines(text: str) -> Iterator[str]:
    lines = iter(re.findall(r"[^\n]*\n|[^\n]+", text))
    for line in lines:
        if len(line.removesuffix("\n")) > MUSL_LINE_LIMIT:
            continue
        if "\0" in line and line.endswith("\n"):
            next(lines, None)  # a NUL hides the newline, so musl skips on to the next one
        else:
            yield line.partition("\0")[0]


def read_musl(text: str, hostname: str, environ: Mapping[str, str]) -> ResolverConfig:
    servers: list[str | None] = []
    search: list[str] = []
    numbers = dict(DEFAULTS)
    for match in filter(None, map(_MUSL_LINE.match, _musl_lines(text))):
        words = _MUSL_WORD.findall(match[2])
        if match[1] == "nameserver":
            servers.extend(map(parse_c_address, words[:1]))
        elif match[1] == "options":
            for name, limit in MUSL_LIMITS.items():
                if (first := re.search(rf"{name}:([0-9]*)", match[2])) and first[1]:
                    numbers[name] = min(int(first[1]), limit)
        else:
            search = words
    return _finish(servers, ("127.0.0.1",), search, numbers, set())


def _read_go_option(word: str, numbers: dict[str, int], flags: set[str]) -> None:
    if match := re.match(r"(ndots|timeout|attempts):0*([0-9]{0,9})", word):
        value = min(int(match[2] or 0), _GO_LARGEST_NUMBER)
        numbers[match[1]] = min(value, 15) if match[1] == "ndots" else max(value, 1)
    elif word in GO_FLAGS:
        flags.add(GO_FLAGS[word])


def read_go(text: str, hostname: str, environ: Mapping[str, str]) -> ResolverConfig:
    servers: list[str | None] = []
    search: list[str] = []
    numbers, flags = dict(DEFAULTS), set[str]()
    for line in text.split("\n"):
        if len(line) > _GO_LINE_LIMIT:
            break
        keyword, *words = _GO_WORD.findall(line) or [""]
        if keyword == "nameserver":
            servers.extend(map(parse_address, words[:1]))
        elif keyword == "domain" and words:
            search = words[:1]
        elif keyword == "search":
            search = [word for word in words if word != "."]
        elif keyword == "options":
            for word in words:
                _read_go_option(word, numbers, flags)
    if not search and (domain := hostname.partition(".")[2]):
        search = [domain]
    # EDNS is on whatever the file says, unless the last such setting in GODEBUG turns it off.
    settings = dict(setting.partition("=")[::2] for setting in environ.get("GODEBUG", "").split(","))
    flags = flags - {"edns0"} if settings.get("netedns0") == "0" else flags | {"edns0"}
    return _finish(servers, ("127.0.0.1", "::1"), search, numbers, flags)
