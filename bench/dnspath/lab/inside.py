"""The lab's own process, inside the sandbox. It tears nothing down: the sandbox's end does."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from pyroute2 import NetlinkError

from dnspath.errors import HarnessError, InputError
from dnspath.lab.blueprint import Blueprint
from dnspath.lab.etc import hide_host_resolvers, use_resolv_conf
from dnspath.lab.job import Job, came_from_terminal
from dnspath.lab.network import raise_loopback
from dnspath.lab.site import Site
from dnspath.lab.timeline import Timeline
from dnspath.lab.topology import CLIENT_NODE
from dnspath.results.layout import LOGS
from dnspath.results.recorder import now_us
from dnspath.signals import STOP_SIGNALS, on_stop_signals


def run_job(job: Job, folder: Path) -> int:
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: signals.append(received))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        site = _build(job, folder)
        if job.run_dir is None:
            return 128 + signals[0] if signals else _run_in_pod(site, job.command)
        from dnspath.lab.session import run_session

        os.environ["DNSPATH_NODE"] = CLIENT_NODE
        tempfile.tempdir = str(folder)  # gone with the lab, however it ends
        run_session(site, job.run_dir, lambda: bool(signals))
    except NetlinkError as error:
        raise HarnessError(
            f"the kernel refused a part of the lab ({os.strerror(error.code)}); it needs veth, conntrack and "
            "nftables with NAT, and VXLAN or IPv6 where the scenario asks for them"
        ) from None
    except OSError as error:
        raise HarnessError(f"the lab could not go on: {error}") from None
    return 0


def _build(job: Job, folder: Path) -> Site:
    blueprint = Blueprint(job.spec, folder)
    raise_loopback()
    hide_host_resolvers(folder)
    (folder / "resolv.conf").write_text(blueprint.resolv_conf)
    use_resolv_conf(folder / "resolv.conf", required=bool(job.command))
    return Site(blueprint, job.run_dir / LOGS if job.run_dir else folder)


def _run_in_pod(site: Site, command: tuple[str, ...]) -> int:
    timeline = Timeline(site)
    timeline.play(now_us())
    try:
        with site.pods[0].entered():
            process = subprocess.Popen(command, env={**os.environ, "DNSPATH_IN_LAB": "1"})
    except OSError as error:
        raise InputError(f"cannot run {command[0]!r}: {error.strerror}; give a program after --") from None
    with on_stop_signals(lambda number: None if came_from_terminal(number) else process.send_signal(number)):
        code = process.wait()
    timeline.halt()
    facts, deaths = timeline.facts(), site.fleet.deaths()
    drops = [f"the fault {name} dropped {n:,} packets" for name, f in facts["faults"].items() if (n := f["dropped"])]
    for line in (*deaths["problems"], *deaths["notes"], *facts["problems"], *site.troubles(), *drops):
        print(f"dnspath: {line}", file=sys.stderr)
    return code if code >= 0 else 128 - code
