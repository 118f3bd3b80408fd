"""`dnspath pcap` beside tshark on a million packets: `python -m tests.perf.large_capture`."""

import json
import random
import re
import statistics
import struct
import tempfile
from pathlib import Path

from tests.perf.cost import cost
from tests.perf.rig import program
from tests.support.tools import DNSPATH

PACKETS = 1_000_000
LEAST_TIMES_FASTER = 3
MOST_MB = 300
_SERVICE = bytes([10, 96, 0, 10])
_NAMES = [b"\5cart%d\4shop\3svc\7cluster\5local\0" % digit for digit in range(10)]
_ANSWER = b"\xc0\x0c\0\1\0\1\0\0\0\x1e\0\4\xc0\0\2\1"


def write(path, packets):
    """Sixteen pods making 20,000 A and AAAA lookups a second on Ethernet. 0.3% of queries get no reply."""
    chance, written, time_us = random.Random(1), 0, 1_700_000_000 * 10**6

    def add(delay_us, source, destination, ports, message):
        nonlocal written
        ip = struct.pack(
            "!BxHHHBBxx4s4s", 0x45, 28 + len(message), written % 65536, 0x4000, 64, 17, source, destination
        )
        frame = bytes(12) + b"\x08\0" + ip + struct.pack("!HHHxx", *ports, 8 + len(message)) + message
        file.write(struct.pack("<IIII", *divmod(time_us + delay_us, 10**6), len(frame), len(frame)) + frame)
        written += 1

    with path.open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1))
        while written < packets:
            time_us += 50
            pod, port = bytes([10, 244, 0, chance.randrange(2, 18)]), chance.randrange(32768, 61000)
            name = chance.choice(_NAMES)
            asks = [(chance.randbytes(2), name + struct.pack("!HH", qtype, 1)) for qtype in (1, 28)]
            for number, question in asks:
                add(0, pod, _SERVICE, (port, 53), number + b"\1\0\0\1" + bytes(6) + question)
            for number, question in asks:
                if chance.random() >= 0.003:
                    add(20, _SERVICE, pod, (53, port), number + b"\x81\x80\0\1\0\1" + bytes(4) + question + _ANSWER)


def measure(packets=PACKETS, rounds=5):
    """For dnspath and for tshark, the median seconds and megabytes. tshark prints only its DNS statistics."""
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "large.pcap"), packets)
        commands = [*DNSPATH, "pcap", path, "--json"], [program("tshark"), "-n", "-q", "-z", "dns,tree", "-r", path]
        ours, theirs = zip(*([cost(command) for command in commands] for _ in range(rounds)), strict=True)
    found = json.loads(ours[0][2])
    counted = [int(re.search(rf"^ *{kind} +(\d+)", theirs[0][2], re.M)[1]) for kind in ("Query", "Response")]
    assert [found["queries"], found["responses"]] == counted
    return [[statistics.median(run[column] for run in runs) for column in (0, 1)] for runs in (ours, theirs)]


def pcap(_):
    """The row of `make bench`."""
    (ours_s, ours_mb), (theirs_s, theirs_mb) = measure()
    figure = (
        f"{theirs_s / ours_s:.1f}x ({ours_s:.1f} against {theirs_s:.1f} s), {ours_mb:.0f} against {theirs_mb:.0f} MB"
    )
    held = theirs_s >= LEAST_TIMES_FASTER * ours_s and ours_mb < MOST_MB
    yield "dnspath pcap on a million packets against tshark", figure, f">= {LEAST_TIMES_FASTER}x, < {MOST_MB} MB", held


if __name__ == "__main__":
    print(*next(pcap(None)))
