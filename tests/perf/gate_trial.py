"""How the gate judges real runs. It takes about a quarter of an hour: `python -m tests.perf.gate_trial FOLDER`.

Each comparison has ten runs of its own, dealt in turn to the baseline and the candidate.
"""

import json
import os
import random
import select
import socket
import sys
import threading
import time
from collections import Counter, deque
from pathlib import Path

from dnspath.results.stored import find_runs
from tests.support.isolation import isolate
from tests.support.tools import dnspath

ADDRESS = "127.0.0.11"
LOAD = f"--nameserver {ADDRESS} --name api.example.com. --option timeout:1 --rate 2200 --duration 1 --no-capture"
RUNS_A_SIDE = 5
# A lookup sends two queries, so these stall about 0.3%, 1% (p99's cliff) and 3% of lookups.
LOSSES = [0.0015] * 3 + [0.005] * 4 + [0.015] * 3
REGRESSIONS = {"a delay of 5 ms": {"delay_s": 0.005}, "stalls from 0 to 0.5%": {"loss": 0.0025}}
_A_RECORD = bytes.fromhex("c00c 0001 0001 0000001e 0004 c0000201")


class Responder(threading.Thread):
    """Answers A with an address and AAAA with no data. It drops `loss` of the queries and holds the rest."""

    def __init__(self):
        super().__init__(daemon=True)
        self.behave()
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
        self.socket.bind((ADDRESS, 53))

    def behave(self, loss=0.0, delay_s=0.0):
        self.loss, self.delay_s = loss, delay_s

    def run(self):
        held, chance = deque(), random.Random(1)
        while True:
            if select.select([self.socket], [], [], max(held[0][0] - time.monotonic(), 0) if held else None)[0]:
                query, client = self.socket.recvfrom(512)
                record = _A_RECORD if query[-4:-2] == b"\0\1" else b""
                reply = query[:2] + b"\x81\x80\0\1\0" + bytes([bool(record)]) + bytes(4) + query[12:] + record
                if chance.random() >= self.loss:
                    held.append((time.monotonic() + self.delay_s, reply, client))
            while held and held[0][0] <= time.monotonic():
                self.socket.sendto(*held.popleft()[1:])


def measure(folder, seed, repeat=1):
    dnspath("run", *LOAD.split(), "--seed", seed, "--repeat", repeat, "--out", folder, timeout_s=600)


def judge(folder, title):
    gate = dnspath("gate", folder / "candidate", "--baseline", folder / "baseline", "--json", expect=None)
    verdict = json.loads(gate.stdout)
    reasons = [f"{c['metric']}: {c['reason']}" for c in verdict["checks"] if c["outcome"] not in ("pass", "skipped")]
    print(f"{title}: {verdict['verdict']} (load average {os.getloadavg()[0]:.1f})", *reasons, sep="\n  ", flush=True)
    return verdict["verdict"]


def same_against_same(responder, folder, seed, loss):
    responder.behave(loss=loss)
    measure(folder / "all", seed, 2 * RUNS_A_SIDE)
    for number, run in enumerate(find_runs(folder / "all")):
        (side := folder / ("baseline", "candidate")[number % 2]).mkdir(exist_ok=True)
        run.path.rename(side / run.path.name)
    return judge(folder, f"same against same, {loss:.2%} of queries lost")


def regression(responder, folder, title):
    for seed in range(RUNS_A_SIDE):
        for side, fault in (("baseline", {}), ("candidate", REGRESSIONS[title])):
            responder.behave(**fault)
            measure(folder / side, seed)
    return judge(folder, title)


def main(folder):
    isolate()
    folder.mkdir(parents=True)
    responder = Responder()
    responder.start()
    losses = [loss for lossy in LOSSES for loss in (0, lossy)]
    same = Counter(same_against_same(responder, folder / f"same-{n}", 100 * n, loss) for n, loss in enumerate(losses))
    worse = [regression(responder, folder / f"worse-{n}", title) for n, title in enumerate(REGRESSIONS)]
    print(f"same against same: {dict(same)}; real regressions: {worse}")
    return 0 if same["regression"] <= 1 and set(worse) == {"regression"} else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
