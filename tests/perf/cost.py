"""A command's time and memory. A child's peak starts at its parent's, so a small process starts it: this file."""

import os
import subprocess
import sys
import time


def cost(command):
    """Wall seconds, peak resident megabytes, and what it printed."""
    done = subprocess.run([sys.executable, __file__, *map(str, command)], capture_output=True, text=True, check=True)
    seconds, megabytes = map(float, done.stderr.split())
    return seconds, megabytes, done.stdout


if __name__ == "__main__":
    started_s = time.perf_counter()
    child = subprocess.Popen(sys.argv[1:], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    print(time.perf_counter() - started_s, usage.ru_maxrss * 1024 / 1e6, file=sys.stderr)
    sys.exit(child.returncode)
