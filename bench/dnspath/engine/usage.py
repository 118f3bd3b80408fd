"""What this process has had of the machine, and what it was denied."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def _throttled_s() -> float | None:
    """The time for which this process's cgroup has been held back by its CPU limit."""
    try:
        memberships = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return None
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        # In a container, its own cgroup is mounted as the root.
        for folder in (_CGROUPS / controllers / path.lstrip("/"), _CGROUPS / controllers):
            try:
                match = re.search(r"^throttled_(usec|time) (\d+)", (folder / "cpu.stat").read_text(), re.MULTILINE)
            except OSError:
                continue
            if match:
                return int(match[2]) / (1e6 if match[1] == "usec" else 1e9)
    return None


def network_identity() -> str:
    """Equal for two processes that share a network namespace."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/net').st_ino}"


class Usage:
    def __init__(self) -> None:
        self._cpu_s, self._throttled_s = time.process_time(), _throttled_s()

    def since_start(self) -> dict[str, float | None]:
        throttled_s = _throttled_s()
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return {
            "cpu_s": round(time.process_time() - self._cpu_s, 3),
            "throttled_s": None if throttled_s is None else round(throttled_s - (self._throttled_s or 0), 3),
            "peak_rss_mb": round(int(peak[1]) / 1024, 1) if peak else None,
        }
