"""What the observer processes share: their orders, their namespaces, and knowing when to stop."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dnspath import linux


class Orders:
    """Reads what `launch.Observers` sent to this process."""

    def __init__(self) -> None:
        self.stopping = False
        signal.signal(signal.SIGTERM, self._stop)
        self.run_dir, self._parent = Path(sys.argv[1]), int(sys.argv[2])
        self.plans: list[list[Any]] = json.load(sys.stdin)

    def _stop(self, *_: object) -> None:
        self.stopping = True

    def say_ready(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), b"ready\n")

    @property
    def orphaned(self) -> bool:
        """Asked, not signalled: the kernel's parent-death signal comes when the starting thread ends."""
        return os.getppid() != self._parent


@contextlib.contextmanager
def inside(netns_descriptor: int | None) -> Iterator[None]:
    if netns_descriptor is None:
        yield
        return
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        linux.enter_network_namespace(netns_descriptor)
        try:
            yield
        finally:
            # The root of a user namespace may not return to the host's network, and then has no plan for it either.
            with contextlib.suppress(PermissionError):
                linux.enter_network_namespace(home)
    finally:
        os.close(home)
