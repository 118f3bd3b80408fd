"""`dnspath resolve`."""

from __future__ import annotations

import json
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dnspath.cli.common import new_app, parse_flag, say
from dnspath.cli.podflags import option, pod_from_flags, print_safely, words
from dnspath.errors import InputError

if TYPE_CHECKING:
    from dnspath.engine.trace import Trace
    from dnspath.resolver.machine import Result

app = new_app()


def _parse_types(text: str) -> tuple[int, ...]:
    from pydantic import ValidationError

    from dnspath.scenario.workload import Name

    try:
        return Name.model_validate({"name": "any", "types": text}).types
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def _ask_system(resolv_conf: bytes, name: str, types: tuple[int, ...], timeout_s: float) -> tuple[Result, Trace]:
    from dnspath.engine import system
    from dnspath.engine.trace import Trace

    system.check_types(types)
    system.adopt_resolv_conf(resolv_conf.decode(errors="replace"))
    call = system.call_getaddrinfo(name, types, timeout_s)
    return call.result, Trace([], round((call.end_s - call.start_s) * 1e6), 0)


@app.command()
def resolve(
    name: Annotated[str, typer.Argument(metavar="NAME", help="As an application would pass it.")],
    resolv_conf: Annotated[Path | None, option("FILE", "The file to follow; /etc/resolv.conf.")] = None,
    nameserver: Annotated[list[str] | None, option("IP", "Ask this server, with no file. May be repeated.")] = None,
    profile: Annotated[str, option("NAME", "glibc (the default), musl, musl-1.2.3, go or system.")] = "glibc",
    ndots: Annotated[str | None, option("N", "Replaces the file's ndots.")] = None,
    search: Annotated[list[str] | None, option("DOMAIN", "Replaces the file's search list. May be repeated.")] = None,
    options: Annotated[list[str] | None, option("OPTION", "Adds an option, such as use-vc.", "--option")] = None,
    kind: Annotated[str, option("TYPE", "A, AAAA, both (the default), or one such as SRV.", "--type")] = "both",
    as_json: Annotated[bool, typer.Option("--json", help="Print the lookup as JSON.")] = False,
) -> None:
    """Make one lookup as a pod's resolver would, and explain each query. Exits 0 with an answer, 1 without."""
    from dnspath.doctor.explain import Explanation
    from dnspath.doctor.patient import HOST_RESOLV_CONF, read_resolv_conf
    from dnspath.engine.single import resolve_once
    from dnspath.resolver.kubelet import with_overrides
    from dnspath.resolver.machine import Outcome, ThreadState
    from dnspath.resolver.profiles import load_resolver
    from dnspath.scenario.fields import check_address

    if not name or not name.isprintable():
        raise InputError(f"{name[:80]!r} is not a name; give one such as api.example.com")
    if resolv_conf and nameserver:
        raise InputError("--resolv-conf and --nameserver both say whom to ask; give one")
    types = parse_flag("--type", _parse_types, kind)
    pod = pod_from_flags(profile=profile, ndots=ndots, search=search and words(search), options=words(options))
    if len(pod.profiles) > 1:
        raise InputError("--profile: one lookup has one profile; give one")
    (profile,) = pod.profiles
    if nameserver:
        servers = [parse_flag("--nameserver", check_address, server) for server in words(nameserver) or [""]]
        source, text = "--nameserver", "".join(f"nameserver {server}\n" for server in servers)
    else:
        path = resolv_conf or HOST_RESOLV_CONF
        source, text = str(path), read_resolv_conf(path).decode("latin-1")
    data = with_overrides(text, pod).encode("latin-1")
    reader = "glibc" if profile == "system" else profile
    resolver = load_resolver(reader, data, hostname=socket.gethostname(), environ=os.environ)
    for remark in resolver.config.remarks:
        # Line numbers would be those of the file with the flags laid over it.
        shown = remark if data == text.encode("latin-1") else remark._replace(line=None)
        say(f"warning: {source}: {shown}")
    thread = ThreadState()
    if profile == "system":
        result, trace = _ask_system(data, name, types, resolver.config.timeout_s)
    else:
        result, trace = resolve_once(resolver, name, types, thread)
    explanation = Explanation(name, types, profile, source, resolver, thread, result, trace)
    print_safely(json.dumps(explanation.as_json(), indent=2) if as_json else explanation.as_text())
    raise typer.Exit(0 if result.outcome == Outcome.ANSWER else 1)
