"""What the lab's process is asked to do, and the passing of signals on the way to it."""

from __future__ import annotations

import os
import signal
from pathlib import Path
from typing import NamedTuple

from dnspath.scenario.model import RunSpec


class Job(NamedTuple):
    spec: RunSpec
    run_dir: Path | None = None  # measure into this,
    command: tuple[str, ...] = ()  # or run this in a pod


def came_from_terminal(number: int) -> bool:
    """Ctrl-C reaches the whole foreground group, so passing it on would deliver it twice."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return number == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
