"""The lab as its callers see it: check what is asked, then measure it or run a command in it."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from dnspath.errors import DnspathError, HarnessError
from dnspath.lab.blueprint import Blueprint
from dnspath.lab.job import Job, came_from_terminal
from dnspath.scenario.model import RunSpec
from dnspath.signals import on_stop_signals


def check(specs: Iterable[RunSpec]) -> None:
    """Refuses what cannot run here, before anything starts."""
    if sys.platform != "linux":
        raise HarnessError("the lab is made of Linux's network namespaces; run it on Linux, or in a Linux VM")
    for spec in specs:
        if spec.repeat == 1:
            try:
                Blueprint(spec, Path())
            except DnspathError as error:
                raise type(error)(f"variant {spec.variant}: {error}") from None
    _run_in_sandbox(None)


def measure(spec: RunSpec, run_dir: Path) -> None:
    """Makes one run in a fresh lab, and leaves it unsealed. SIGINT and SIGTERM end the load early, and cleanly."""
    _run_in_sandbox(Job(spec, run_dir.absolute()))


def run_command(spec: RunSpec, command: Sequence[str]) -> int:
    """Runs it in the first pod of a fresh lab, and returns its exit code."""
    return _run_in_sandbox(Job(spec, command=tuple(command)))


def _run_in_sandbox(job: Job | None) -> int:
    on_terminal = bool(job and job.command)
    signals = []

    def pass_on(number: int) -> None:
        signals.append(number)
        if not (on_terminal and came_from_terminal(number)):
            keeper.send_signal(number)

    with open(os.memfd_create("job"), "w+b") as orders, open(os.memfd_create("verdict"), "w+b") as verdict:
        orders.write(pickle.dumps(job) if job else b"")
        orders.seek(0)
        descriptors = (orders.fileno(), verdict.fileno())
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "dnspath.lab.sandbox", *map(str, (os.getpid(), *descriptors))],
            pass_fds=descriptors,
            stdin=None if on_terminal else subprocess.DEVNULL,
            start_new_session=not on_terminal,
        )
        if job is None:
            code = keeper.wait()
        else:
            with on_stop_signals(pass_on):
                code = keeper.wait()
        verdict.seek(0)
        if error := verdict.read():
            raise pickle.loads(error)
    if code and not on_terminal and not signals:
        how = f"was killed by signal {-code if code < 0 else code - 128}" if not 0 < code < 128 else "failed"
        raise HarnessError(f"the lab's process {how}")
    return code if code >= 0 else 128 - code
