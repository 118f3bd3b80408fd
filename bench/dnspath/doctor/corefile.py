"""Where a CoreDNS sends the names that are not its own."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from dnspath.errors import InputError
from dnspath.resolver.config import parse_address
from dnspath.textfile import read_text

_MAX_BYTES = 1024 * 1024
_TOKEN = re.compile(r'"[^"\n]*"|#.*|[{}](?!\S)|\S+?(?=\{(?!\S))|\S+')
_ROOT_ZONE = re.compile(r"(dns://)?\.(:53)?,?")
_PORT_53 = re.compile(r"(?:dns://)?(?:\[(.*)\](?::53)?|([^:]*):53|(.*))")


@dataclass
class Forwarding:
    """What the root zone's server block says."""

    addresses: list[str] = field(default_factory=list)  # those on port 53
    follows_resolv_conf: bool = False
    bound: list[str] = field(default_factory=list)  # empty when it listens on every address


def _address(word: str) -> str | None:
    match = _PORT_53.fullmatch(word)
    return parse_address(match[1] or match[2] or match[3] or "") if match else None


def read_corefile(path: Path) -> Forwarding:
    """Also reads the Corefile inside `kubectl get configmap coredns -o yaml`."""
    forwarding, depth, in_root, blocks = Forwarding(), 0, False, 0
    for line in read_text(path, what="a Corefile", limit_bytes=_MAX_BYTES).split("\n"):
        words = [token.strip('"') for token in _TOKEN.findall(line) if token[0] != "#"]
        if depth == 0 and "{" in words:
            zones, words = words[: words.index("{")], words[words.index("{") + 1 :]
            in_root, depth, blocks = any(map(_ROOT_ZONE.fullmatch, zones)), 1, blocks + bool(zones)
        if depth == 1 and in_root and words[:2] in (["forward", "."], ["proxy", "."]):
            forwarding.addresses += filter(None, map(_address, words[2:]))
            forwarding.follows_resolv_conf |= any(word.startswith("/") for word in words[2:])
        elif depth == 1 and in_root and words[:1] == ["bind"]:
            forwarding.bound += filter(None, map(parse_address, words[1:]))
        depth = max(depth + words.count("{") - words.count("}"), 0)
    if not blocks:
        raise InputError(
            f"{path}: has no server block such as `.:53 {{`; "
            "give what `kubectl -n kube-system get configmap coredns -o jsonpath='{.data.Corefile}'` prints"
        )
    return forwarding
