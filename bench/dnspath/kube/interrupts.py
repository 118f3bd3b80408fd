"""Ctrl-C, SIGTERM and a closed terminal: each ends a test, but none may leave a run half made or half deleted."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from typing import Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """While this is entered, each of those signals raises KeyboardInterrupt unless it is being put off."""

    def __init__(self) -> None:
        self.count = 0
        self._put_off: float = 0

    def __enter__(self) -> Self:
        heeded = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
        self._handlers = {number: signal.signal(number, self._handle) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _handle(self, *_: object) -> None:
        self.count += 1
        if self.count > self._put_off:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def put_off(self, how_many: float = float("inf")) -> Iterator[None]:
        """The first so many are only counted. `check` raises them later."""
        before, self._put_off = self._put_off, how_many
        try:
            yield
        finally:
            self._put_off = before

    def check(self) -> None:
        if self.count > self._put_off:
            raise KeyboardInterrupt
