"""The profiles by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from dnspath.errors import InputError
from dnspath.resolver import dialects
from dnspath.resolver.config import ResolverConfig
from dnspath.resolver.glibc import Glibc
from dnspath.resolver.go import Go
from dnspath.resolver.musl import Musl, OldMusl
from dnspath.resolver.review import review
from dnspath.resolver.stub import Stub, as_bytes_text


class _Profile(NamedTuple):
    read: Callable[[str, str, Mapping[str, str]], ResolverConfig]
    build: Callable[[ResolverConfig, int | None], Stub]


_PROFILES = {
    "glibc": _Profile(dialects.read_glibc, Glibc),
    "musl": _Profile(dialects.read_musl, Musl),
    "musl-1.2.3": _Profile(dialects.read_musl, OldMusl),
    "go": _Profile(dialects.read_go, Go),
}
PROFILES = tuple(_PROFILES)


def load_resolver(
    profile: str,
    resolv_conf: bytes,
    *,
    hostname: str = "",
    environ: Mapping[str, str] = MappingProxyType({}),
    seed: int | None = None,
) -> Stub:
    """One process's resolver. `seed` fixes the nameserver at which glibc's `rotate` starts."""
    if profile not in _PROFILES:
        raise InputError(f"{profile!r} is not a profile; choose from {', '.join(PROFILES)}")
    text = resolv_conf.decode("latin-1")
    environ = {key: as_bytes_text(value) for key, value in environ.items()}
    config = _PROFILES[profile].read(text, as_bytes_text(hostname), environ)
    config = dataclasses.replace(config, remarks=review(profile, text, config, environ))
    return _PROFILES[profile].build(config, seed)
