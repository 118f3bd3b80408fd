"""The Locust process that `launch` starts: tied to its parent, and with the run's resolv.conf if it needs that."""

from __future__ import annotations

import os
import sys

from dnspath import linux


def main(parent_pid: str, resolv_conf_path: str, *locust_arguments: str) -> None:
    linux.die_with_parent()
    if os.getppid() != int(parent_pid):
        sys.exit(1)
    if resolv_conf_path:
        from dnspath.engine.system import adopt_resolv_conf

        with open(resolv_conf_path, newline="") as file:
            adopt_resolv_conf(file.read())  # a new user namespace needs one thread, so this cannot wait for Locust
        linux.die_with_parent()
    os.execv(sys.executable, [sys.executable, "-P", "-m", "locust", *locust_arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
