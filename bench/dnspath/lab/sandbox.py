"""The lab's outermost processes. They put it in namespaces of its own, so that however it ends, nothing is left.

    dnspath ── keeper ── init (1 in the new PID namespace) ── the lab ── servers, observers, load

Each of the first three dies with its parent, and when init dies the kernel kills everything below it. This module
imports little: a process must have one thread to make a user namespace.
"""

from __future__ import annotations

import os
import pickle
import re
import select
import signal
import socket
import sys
import tempfile
from pathlib import Path

from dnspath import linux
from dnspath.errors import DnspathError, HarnessError
from dnspath.signals import STOP_SIGNALS

HOSTNAME = "lab"
_PARENT_DIED = signal.SIGUSR1
_AWAITED = {*STOP_SIGNALS, signal.SIGHUP, signal.SIGCHLD, _PARENT_DIED}
_FROM_TERMINAL = 0x80
_NEEDED_CAPABILITIES = 1 << 10 | 1 << 12 | 1 << 13 | 1 << 21  # NET_BIND_SERVICE, NET_ADMIN, NET_RAW, SYS_ADMIN
_NOSUID_NODEV_NOEXEC = 0xE
_SWITCHES = {  # a sysctl, the value that forbids, and one that allows
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "10000"),
}
_IN_A_CONTAINER = "in a container, start it with --privileged"


def _forbidden(error: OSError) -> HarnessError:
    mend = _IN_A_CONTAINER
    for name, (forbids, allows) in _SWITCHES.items():
        path = Path("/proc/sys", *name.split("."))
        if os.access(path, os.R_OK) and path.read_text().strip() == forbids:
            mend = f"or allow them with `sudo sysctl {name}={allows}`"
    return HarnessError(
        f"the lab needs user namespaces, which are forbidden here ({error.strerror}); run as root, {mend}"
    )


def _leave_host() -> None:
    capabilities = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    try:
        if not capabilities or ~int(capabilities[1], 16) & _NEEDED_CAPABILITIES:
            linux.become_root_of_new_user_namespace()
        linux.unshare(linux.CLONE_NEWPID)
    except OSError as error:
        raise _forbidden(error) from None


def _furnish(folder: str) -> None:
    try:
        linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWNET | linux.CLONE_NEWUTS)
        linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
        linux.mount("tmpfs", folder, kind="tmpfs")
        linux.mount("proc", "/proc", kind="proc", flags=_NOSUID_NODEV_NOEXEC)
        socket.sethostname(HOSTNAME)
    except OSError as error:
        raise HarnessError(
            f"the lab may not make its own network and mounts here ({error.strerror}); run as root, {_IN_A_CONTAINER}"
        ) from None


def _supervise(child: int) -> int:
    """Passes signals on and reaps orphans until the child ends. Returns its exit code, as a shell would."""
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code
        received = signal.sigwaitinfo(_AWAITED)
        if received.si_signo in (_PARENT_DIED, signal.SIGHUP):
            os.kill(child, signal.SIGKILL)
        elif received.si_signo != signal.SIGCHLD and received.si_code != _FROM_TERMINAL:  # that reaches it directly
            os.kill(child, received.si_signo)


def _be_keeper(parent: int, job: int) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    _leave_host()
    linux.die_with_parent(_PARENT_DIED)
    if os.getppid() != parent:
        return 1
    try:
        folder = tempfile.mkdtemp(prefix="dnspath-lab-", dir="/tmp" if os.access("/tmp", os.W_OK) else None)
    except OSError as error:
        raise HarnessError(f"the lab cannot make a temporary folder: {error.strerror}; set TMPDIR") from None
    lifeline, held_by_keeper = os.pipe()
    if init := os.fork():
        code = _supervise(init)
        os.rmdir(folder)
        return code
    os.close(held_by_keeper)
    linux.die_with_parent()
    return 1 if select.select([lifeline], [], [], 0)[0] else _be_init(folder, job)


def _be_init(folder: str, job: int) -> int:
    _furnish(folder)
    if not os.fstat(job).st_size:  # only a trial of whether a lab can be made
        return 0
    if lab := os.fork():
        return _supervise(lab)
    from dnspath.lab.inside import run_job

    with open(job, "rb") as file:
        return run_job(pickle.load(file), Path(folder))


def _main(parent: int, job: int, verdict: int) -> None:
    os.set_inheritable(verdict, False)
    try:
        code = _be_keeper(parent, job)
    except DnspathError as error:
        os.write(verdict, pickle.dumps(error))
        code = error.exit_code
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
