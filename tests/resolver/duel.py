"""Runs a real resolver and its profile through the same case, each on a stage of its own, and compares them."""

import difflib
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from dnspath.engine.loop import SocketLoop
from dnspath.resolver.machine import Outcome, ThreadState
from tests.resolver.script import read_query
from tests.resolver.simulation import load
from tests.resolver.stage import Stage, enter_namespaces
from tests.support.tools import need

_CLIENTS = Path(__file__).parent / "clients"
_TOLERANCE_S = 0.15
_LONGEST_RUN_S = 60
_AT_ONCE = 16
_SEEDS = (0, 1, 7, 2, 9, 8)  # one for each try; between them, `rotate` starts at every server

# What the real clients may print for each of our outcomes, which say more than an application is told.
_FAILURES = {"notfound", "nodata", "again", "timeout", "error"}
_C_STATUSES = {
    Outcome.ANSWER: {"ok"},
    Outcome.NXDOMAIN: {"notfound"},
    Outcome.NODATA: {"nodata"},
    Outcome.TIMEOUT: {"again"},
    Outcome.SERVFAIL: {"again"},
    Outcome.UNREACHABLE: {"again"},
    Outcome.REFUSED: {"again"},
    Outcome.ERROR: _FAILURES | {"crash"},
}
_STATUSES = {
    "glibc": _C_STATUSES | {Outcome.NODATA: {"nodata", "notfound"}},  # the second for records with no address
    "musl": _C_STATUSES,
    "musl-1.2.3": _C_STATUSES | {Outcome.NODATA: {"nodata", "notfound"}},
    "go": _C_STATUSES
    | {Outcome.NODATA: {"notfound"}, Outcome.TIMEOUT: {"timeout"}, Outcome.REFUSED: {"error"}}
    | {Outcome.UNREACHABLE: {"again", "error"}},
}
_FAILURES_OVER_TCP = (Outcome.SERVFAIL, Outcome.REFUSED, Outcome.UNREACHABLE)  # glibc may call these "no such name"


class Run(NamedTuple):
    lookups: list  # (status or outcome, seconds, sorted addresses)
    queries: list  # (seconds since the first, what was sent)


def build_clients(folder):
    source = str(_CLIENTS / "lookup.c")
    commands = {
        "glibc": [need("gcc"), source, "-lresolv", "-o"],
        "musl": [sys.executable, "-m", "ziglang", "cc", "-target", f"{os.uname().machine}-linux-musl", source, "-o"],
        "musl-1.2.3": [need("musl-gcc"), "-static", source, "-o"],
        "go": [need("go"), "build", "-C", str(_CLIENTS), "-o"],
    }
    environ = {**os.environ, "CGO_ENABLED": "0", "GOTOOLCHAIN": "local"}
    for profile, command in commands.items():
        subprocess.run([*command, folder / profile, *["lookup.go"] * (profile == "go")], check=True, env=environ)
    return {profile: folder / profile for profile in commands}


def _in_fixed_order(profile, seen):
    """Numbers sockets and ids by first use. Go's two types run apart, and so do musl's types and servers."""

    def lane(query):
        kind = read_query(query.data).type if query.data else 0
        return () if profile == "glibc" else (kind,) if profile == "go" else (kind, query.server)

    sockets, ids, queries = {}, {}, []
    for query in sorted(seen, key=lane):
        socket = sockets.setdefault((query.transport, query.socket), len(sockets) + 1)
        query_id = ids.setdefault(query.data[:2], len(ids) + 1)
        what = f"{query.server} {query.transport} socket{socket} id{query_id} {query.data[2:]!r}"
        queries.append((query.time_s - seen[0].time_s, what))
    return queries


def _real_lookups(client, case):
    words = [word for name, types in case.questions() for word in (name, str(types[0] if len(types) == 1 else 0))]
    environ = {**case.environ, "GOMAXPROCS": "1"}  # with one thread, Go's goroutines start in a fixed order
    done = subprocess.run([client, *words], capture_output=True, text=True, env=environ, timeout=_LONGEST_RUN_S)
    if done.returncode == -signal.SIGFPE:
        return [("crash", 0, [])] * len(case.lookups)
    assert done.returncode == 0, done
    return [(status, float(s), sorted(found)) for status, s, *found in map(str.split, done.stdout.splitlines())]


def _profile_lookups(profile, case, seed):
    resolver, thread, loop, done = load(profile, case, seed), ThreadState(), SocketLoop(), []
    for name, types in case.questions():
        loop.start(resolver, thread, name, types, done.append)
        loop.run()
    return [(one.result.outcome.value, one.end_s - one.start_s, sorted(one.result.addresses)) for one in done]


def _perform(profile, case, client, seed):
    signal.alarm(_LONGEST_RUN_S + 5)
    enter_namespaces(case)
    with Stage(case) as stage:
        lookups = _real_lookups(client, case) if client else _profile_lookups(profile, case, seed)
    return Run(lookups, _in_fixed_order(profile, stage.seen))


def agree(profile, real, ours):
    if [what for _, what in real.queries] != [what for _, what in ours.queries]:
        return False
    statuses = _STATUSES[profile]
    if profile == "glibc" and any(" tcp " in what for _, what in real.queries):
        statuses = statuses | dict.fromkeys(_FAILURES_OVER_TCP, _FAILURES - {"nodata"})
    tolerance_s = _TOLERANCE_S + 0.002 * len(real.queries)
    return all(abs(a[0] - b[0]) < tolerance_s for a, b in zip(real.queries, ours.queries, strict=True)) and all(
        status in statuses[outcome] and abs(real_s - our_s) < tolerance_s and real_found == our_found
        for (status, real_s, real_found), (outcome, our_s, our_found) in zip(real.lookups, ours.lookups, strict=True)
    )


def _difference(real, ours):
    def lines(run):
        lookups = [f"{status} {time_s:.1f}s {len(found)} {found[:4]}" for status, time_s, found in run.lookups]
        return [*lookups, *(f"{time_s // 0.25 / 4}s {what}" for time_s, what in run.queries)]

    return "\n".join(difflib.unified_diff(lines(real), lines(ours), "real", "profile", lineterm="", n=2))


def disagreements(clients, duels):
    """`duels` maps keys to (profile, case). Gives a description for each key on which the two sides differ.

    Sides that differ run again, and agree if any two of their runs do: a busy machine can delay a reply, two random
    ports or ids can be equal, and glibc's `rotate` starts anywhere. A wrong profile differs every time.
    """
    runs = {key: ([], []) for key in duels}
    with multiprocessing.get_context("fork").Pool(_AT_ONCE, maxtasksperchild=1) as pool:
        for seed in _SEEDS:
            started = [
                (side, pool.apply_async(_perform, (*duels[key], client, seed)))
                for key in runs
                for side, client in zip(runs[key], (clients[duels[key][0]], None), strict=True)
            ]
            for side, pending in started:
                side.append(pending.get(2 * _LONGEST_RUN_S))
            runs = {
                key: (real, ours)
                for key, (real, ours) in runs.items()
                if not any(agree(duels[key][0], one, other) for one in real for other in ours)
            }
    return {key: f"{duels[key]}\n{_difference(real[-1], ours[-1])}" for key, (real, ours) in runs.items()}
