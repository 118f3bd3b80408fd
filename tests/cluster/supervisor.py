"""Keeps the test cluster up until its standard input closes, then removes every trace of it.

Being a process of its own, it does that even when the tests are killed.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.cluster import node


def _make_cgroups(name):
    """A child of this process's cgroup in each hierarchy, so that the caller's limits still hold."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        hierarchy = controllers.removeprefix("name=") or "unified"
        parent = Path("/sys/fs/cgroup", hierarchy, own.lstrip("/"))
        if parent.is_dir():
            (parent / name).mkdir()
            yield hierarchy, str(parent / name)
            if hierarchy == "cpuset":
                for setting in ("cpuset.cpus", "cpuset.mems"):
                    (parent / name / setting).write_text((parent / setting).read_text())


def _remove_cgroup(folder):
    deadline = time.monotonic() + 30
    while os.path.exists(folder) and time.monotonic() < deadline:
        for inner, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):  # busy until its last process is gone
                os.rmdir(inner)
        time.sleep(0.05)


def main(state, programs):
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    cgroups = {}

    def join_cgroups():
        for folder in cgroups.values():
            Path(folder, "cgroup.procs").write_text("0")

    namespaces = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--mount-proc", "--kill-child"]
    try:
        cgroups.update(_make_cgroups(state.name))
        (state / "logs").mkdir()
        with (state / "logs/node.log").open("w") as log:
            command = ["unshare", *namespaces, sys.executable, node.__file__, programs, json.dumps(cgroups)]
            cluster = subprocess.Popen(
                command, cwd=state, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=join_cgroups
            )
        print(cluster.pid, flush=True)
        sys.stdin.read()
        cluster.kill()
        cluster.wait()
    finally:
        for folder in cgroups.values():
            _remove_cgroup(folder)
        shutil.rmtree(state)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
