"""The observers alone, on the traffic that is already there."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator
from pathlib import Path

from dnspath.observe.launch import Observers
from dnspath.results.recorder import Recorder, now_us
from dnspath.signals import on_stop_signals

_POLL_S = 0.05


def observe(run_dir: Path, *, duration_s: float, interface: str) -> Iterator[int]:
    """Watches until the duration ends, or SIGINT or SIGTERM comes, and yields each second's number, from 0.

    It sends nothing, and does not seal the run.
    """
    node = socket.gethostname()
    recorder = Recorder(run_dir, f"observe {node}")
    signals: list[int] = []
    with on_stop_signals(signals.append), Observers(run_dir) as observers:
        observers.capture(node, role="client", node=node, interface=interface, ongoing=True)
        observers.counters(node, role="client")
        observers.wait_ready()
        start_us, start_s, second = now_us(), time.monotonic(), 0
        recorder.note({"window": {"start_us": start_us, "measure_from_us": start_us}})
        while not signals and (elapsed_s := time.monotonic() - start_s) < duration_s:
            if elapsed_s >= second:
                recorder.note({"window": {"end_us": now_us()}})
                yield second
                second = int(elapsed_s) + 1
            time.sleep(_POLL_S)
        recorder.note({"window": {"end_us": now_us()}})
    recorder.finish()
