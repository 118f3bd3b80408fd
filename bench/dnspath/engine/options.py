"""dnspath's settings as Locust flags (`--dnspath-rate`), environment variables (`DNSPATH_RATE`) and web UI fields."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from locust.argument_parser import get_empty_argument_parser
from pydantic import ValidationError

from dnspath.engine.plan import LoadPlan, OwnTarget
from dnspath.engine.target import parse_nameservers, read_resolv_conf
from dnspath.errors import InputError, parse_flag
from dnspath.scenario.fields import check_label
from dnspath.scenario.model import RunSpec
from dnspath.scenario.overrides import scenario_from_flags
from dnspath.textfile import read_text
from dnspath.units import parse_duration_s, parse_share

_IN_WEB_UI = {
    "scenario": "a scenario's file or bundled name",
    "rate": "lookups a second in all, or max (default 100)",
    "duration": "how long to measure, if not Locust's run time",
    "nameserver": "the servers to ask",
    "resolv_conf": "the resolv.conf to follow (in a pod: the pod's own)",
    "name": "names to look up, with commas between",
    "names": "a file of names: a list, a dnsperf file or a query log",
    "profile": "glibc, musl, musl-1.2.3, go or system",
    "ndots": "replaces the file's ndots",
    "search": "replaces the file's search list",
    "options": "resolv.conf options to add",
    "label": "the run's variant name",
}
_ELSEWHERE = {
    "type": "the record types for --dnspath-name: A, AAAA or both",
    "expect": "the outcome or addresses that --dnspath-name should get",
    "warmup": "load before the measurement, recorded and left out",
    "drain": "how long lookups in flight at the end may take",
    "slow": "the latency above which a lookup is slow",
    "arrivals": "poisson, even, bursts or ramp",
    "seed": "the schedule's seed",
    "out": "the folder for results",
    "max_p99": "exit 1 above this p99, such as 20ms",
    "max_stalled": "exit 1 above this share of stalled lookups, such as 0.1%%",
    "max_failed": "exit 1 above this share of failed lookups",
    # How the harness drives Locust.
    **dict.fromkeys(("plan", "run_spec", "seal", "observe"), argparse.SUPPRESS),
}
_SWITCHES = {
    "reuse_sockets": "keep sockets open between lookups, as dnsperf does",
    "no_capture": "capture no packets",
    "allow_public": "allow a globally routable nameserver",
    "no_stop_on_conntrack": "go on when the conntrack table passes 80%%",
    "no_stop_on_failures": "go on when most lookups fail",
}
_LIMITS = {"max_p99": parse_duration_s, "max_stalled": parse_share, "max_failed": parse_share}
_UNTIL_STOPPED_S = 86400
_MAX_SPEC_BYTES = 64 << 20


def add_arguments(parser: Any) -> None:
    for key, text in (_IN_WEB_UI | _ELSEWHERE | _SWITCHES).items():
        kind: dict[str, Any] = {"action": "store_true"} if key in _SWITCHES else {"default": "", "metavar": key.upper()}
        if key in ("name", "nameserver", "search", "options"):
            kind["action"] = _Join
        flag, variable = f"--dnspath-{key.replace('_', '-')}", f"DNSPATH_{key.upper()}"
        parser.add_argument(flag, help=text, env_var=variable, include_in_web_ui=key in _IN_WEB_UI, **kind)
    # Whatever starts on one machine listens on loopback, unless the user says otherwise.
    parser.set_defaults(web_host="127.0.0.1")
    early = get_empty_argument_parser(add_help=False)
    early.add_argument("--processes", env_var="LOCUST_PROCESSES")
    if early.parse_known_args()[0].processes:
        parser.set_defaults(master_bind_host="127.0.0.1")


class _Join(argparse.Action):
    """A repeated flag adds to one comma-separated text, which is what the web UI can edit."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, ",".join(filter(None, (getattr(namespace, self.dest, ""), values))))


def flags_of(options: argparse.Namespace) -> dict[str, Any]:
    return {key: getattr(options, f"dnspath_{key}", "") for key in _IN_WEB_UI | _ELSEWHERE | _SWITCHES}


def _is_dns_user(kind: Any) -> bool:
    return hasattr(kind, "follows_schedule")


def take_host_from_classes(options: argparse.Namespace, user_classes: Sequence[Any]) -> None:
    """As elsewhere in Locust, a class's `host` is the default."""
    hosts = {kind.host for kind in user_classes if kind.host and _is_dns_user(kind)}
    if hosts and not (options.host or flags_of(options)["nameserver"]):
        if len(hosts) > 1 or not all(map(_is_dns_user, user_classes)):
            raise InputError("a DnsUser's host cannot be its own, since a run has one target; use --nameserver")
        (options.host,) = hosts


def own_target(options: argparse.Namespace, user_classes: Sequence[Any]) -> OwnTarget:
    """Locust's host is the nameserver too, unless users of another kind may be what it is meant for."""
    flags = flags_of(options)
    text = read_resolv_conf(Path(flags["resolv_conf"])) if flags["resolv_conf"] else None
    nameservers = parse_nameservers([flags["nameserver"]])
    if options.host and all(map(_is_dns_user, user_classes)):
        try:
            hosts = parse_nameservers([options.host])
        except InputError:
            raise InputError(f"the host {options.host!r} is no nameserver's address; give an IP, or none") from None
        if nameservers not in ((), hosts):
            raise InputError("the host and --nameserver name different servers; leave one of them empty")
        nameservers = hosts
    return text, nameservers


@dataclass(frozen=True)
class Settings:
    plan: LoadPlan
    out: Path | None
    limits: dict[str, float]
    seal: bool
    observe: bool
    notes: tuple[str, ...] = ()


def read_settings(options: argparse.Namespace, user_classes: Sequence[Any]) -> Settings:
    flags = flags_of(options)
    if flags["plan"]:
        return Settings(LoadPlan.model_validate_json(Path(flags["plan"]).read_bytes()), None, {}, False, True)
    spec, notes = (_read_spec(Path(flags["run_spec"])), ()) if flags["run_spec"] else _spec_from_flags(flags)
    scheduled = any(_is_dns_user(kind) and kind.follows_schedule() for kind in user_classes)
    changes: dict[str, Any] = {} if scheduled else {"rate": "max"}
    if options.run_time:
        left_s = options.run_time - spec.load.warmup_s
        if left_s <= 0:
            raise InputError("--run-time leaves no time after the warm-up; lengthen it")
        changes["duration_s"] = min(left_s, spec.load.duration_s) if flags["duration"] else float(left_s)
    elif not options.headless and "duration_s" not in spec.load.model_fields_set:
        changes["duration_s"] = float(_UNTIL_STOPPED_S)
    if options.num_users:
        changes["users"] = options.num_users
    names = spec.names if scheduled else ()
    spec = spec.model_copy(update={"load": spec.load.model_copy(update=changes), "names": names})
    resolv_conf, nameservers = own_target(options, user_classes)
    return Settings(
        LoadPlan(spec=spec, resolv_conf=resolv_conf, nameservers=nameservers),
        out=Path(flags["out"]) if flags["out"] else None,
        limits={
            key: parse_flag(f"--{key.replace('_', '-')}", parse, flags[key])
            for key, parse in _LIMITS.items()
            if flags[key]
        },
        seal=flags["seal"] != "0",
        observe=flags["observe"] != "0",
        notes=notes if scheduled else (),
    )


def _spec_from_flags(flags: dict[str, Any]) -> tuple[RunSpec, tuple[str, ...]]:
    scenario, notes = scenario_from_flags(flags["scenario"] or None, flags)
    cells = list(scenario.cells())
    if len(cells) > 1:
        raise InputError(f"{flags['scenario']} has a sweep, and Locust makes one run; use `dnspath run`, or remove it")
    return scenario.run_spec(parse_flag("--label", check_label, flags["label"] or "run"), cells[0], 1), notes


def _read_spec(path: Path) -> RunSpec:
    try:
        return RunSpec.model_validate_json(read_text(path, what="a run's settings", limit_bytes=_MAX_SPEC_BYTES))
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
