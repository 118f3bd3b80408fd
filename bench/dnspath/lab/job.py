"""What the lab's process is asked to do, and the passing of signals on the way to it."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from dnspath.lab.sandbox import STOP_SIGNALS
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


@contextlib.contextmanager
def on_stop_signals(act: Callable[[int], object]) -> Iterator[None]:
    """A handler that the caller has installed hears of the signal too."""

    def handle(number: int, frame: FrameType | None) -> None:
        act(number)
        if callable(handler := previous.get(number)) and handler is not signal.default_int_handler:
            handler(number, frame)

    previous: dict[int, Any] = {}
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous |= {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
