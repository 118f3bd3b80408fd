"""Hearing of Ctrl-C and SIGTERM for a while, so that the work in hand can end cleanly."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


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
