"""The time and memory of `summary` and `report` as results grow: `python -m tests.perf.large_results`."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.perf.cost import cost
from tests.support.tools import DNSPATH

SIZES = (1_000_000, 10_000_000)
MOST_TIMES_LONGER = 12
MOST_MB = 2000


def write(folder, count):
    """One run in which 3% of lookups stall, each with its loss and its queries."""
    from tests.analysis import folders

    stalled = count * 3 // 100
    query = {"worker": 0, "sent_us": folders.START_US, "qname": "cart", "qtype": "A", "retransmit": False, "socket": 1}
    capture = {"role": "client", "queries": 2 * count, "unanswered": stalled}
    folders.write_run(
        Path(folder),
        rows=folders.lookups(count, stalled),
        spec={"load": {"rate": 20_000, "duration": count / 20_000}},
        facts={"captures": {"pods": capture}},
        tables={"losses": folders.losses(stalled), "queries": (query | {"lookup": n // 4} for n in range(4 * stalled))},
        workers=4,
    )


def measure(repeats=5):
    """{command: {lookups: (median seconds, peak megabytes)}}"""
    figures = {"summary": {}, "report": {}}
    for count in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, since a child's peak memory starts at its parent's.
            subprocess.run([sys.executable, "-m", __spec__.name, folder, str(count)], check=True)
            for command, by_size in figures.items():
                seconds, megabytes = zip(*(cost([*DNSPATH, command, folder])[:2] for _ in range(repeats)), strict=True)
                by_size[count] = statistics.median(seconds), max(megabytes)
    return figures


def main():
    held = True
    for command, by_size in measure().items():
        (small_s, _), (large_s, large_mb) = by_size.values()
        print(f"{command}: {small_s:.1f} s for 1 million lookups; {large_s:.1f} s and {large_mb:.0f} MB for 10 million")
        held &= large_s <= MOST_TIMES_LONGER * small_s and large_mb < MOST_MB
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(write(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main())
