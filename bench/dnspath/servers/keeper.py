"""Doing work in a second process, which clears up after itself even when the first gets kill -9."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from dnspath import linux
from dnspath.errors import HarnessError
from dnspath.servers.usage import descendants
from dnspath.signals import STOP_SIGNALS

_PR_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def leaving_nothing(stop: Callable[[], object]) -> Iterator[Path]:
    """Gives a temporary folder. The body runs in a child, and the caller's own process only waits and exits with it.

    The child hears through `stop` of SIGINT, SIGTERM and its parent's death. At its end it kills all that it started.
    """
    try:
        temporary = tempfile.TemporaryDirectory(prefix="dnspath-cache-")
    except OSError as error:
        raise HarnessError(f"cannot make a temporary folder: {error.strerror}; set TMPDIR") from None
    with temporary as folder:
        parent = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        if child := os.fork():
            sys.exit(_wait_for(child))
        os.setsid()  # out of reach of what is sent to the parent's whole group
        linux.libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that a server that detaches stays below it
        linux.die_with_parent(signal.SIGTERM)
        if os.getppid() != parent:
            stop()
        _on_stop(lambda _: stop())
        try:
            yield Path(folder)
        finally:
            _kill_descendants()


def _on_stop(act: Callable[[int], object]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: act(received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _wait_for(child: int) -> int:
    _on_stop(lambda number: os.kill(child, number))
    # Left unreaped, so that a late signal cannot go to another process with its number.
    ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    assert ended
    return ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status


def _kill_descendants() -> None:
    with contextlib.suppress(ChildProcessError, PermissionError):  # none is left, or one has become another user
        while left := descendants(os.getpid()):
            for pid in left:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()
