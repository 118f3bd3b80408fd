"""The life of a pod that serves a run: it works until told to stop, then stays until its files are fetched."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from dnspath.errors import DnspathError
from dnspath.kube.inpod import DONE, READY, RESULTS, STOP


def seconds_until_stopped(at_most_s: float = float("inf")) -> Iterator[None]:
    """Says that the pod is ready, then yields once a second."""
    print(READY, flush=True)
    end_s = time.monotonic() + at_most_s
    while time.monotonic() < end_s:
        yield
        for _ in range(10):
            if Path(STOP).exists():
                return
            time.sleep(0.1)


def serve(work: Callable[[Path], None]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # process 1 would otherwise ignore it
    try:
        work(Path(RESULTS))
    except DnspathError as error:
        sys.exit(f"dnspath: {error}")
    Path(DONE).touch()
    while Path(STOP).exists():  # kubectl cannot copy from a pod that has ended
        time.sleep(60)
