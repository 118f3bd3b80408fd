"""A network namespace, held by a file in the lab's private folder."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from dnspath import linux

_CURRENT = "/proc/thread-self/ns/net"


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    with open(_CURRENT, "rb") as home:
        try:
            yield
        finally:
            linux.enter_network_namespace(home.fileno())


class Namespace:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        with _returning():
            linux.unshare(linux.CLONE_NEWNET)
            linux.mount(_CURRENT, str(path), flags=linux.MS_BIND)

    def move_in(self) -> None:
        with self.path.open("rb") as namespace:
            linux.enter_network_namespace(namespace.fileno())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """For the calling thread alone. The sockets and children that it makes meanwhile stay inside."""
        with _returning():
            self.move_in()
            yield

    def set_sysctls(self, values: Mapping[str, int]) -> None:
        """Keys are paths below /proc/sys/net. Only those that each namespace has for itself may be given."""
        with self.entered():
            for key, value in values.items():
                Path("/proc/sys/net", key).write_text(str(value))
