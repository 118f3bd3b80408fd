"""The observers alone, on the traffic that is already there."""

from __future__ import annotations

import signal
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from dnspath.observe.launch import Observers
from dnspath.observe.plan import ALL_INTERFACES, DEFAULT_CAP_BYTES
from dnspath.results.recorder import Recorder, now_us

_POLL_S = 0.05


def observe(
    run_dir: Path,
    *,
    duration_s: float | None = None,
    node: str | None = None,
    role: str = "client",
    capture_role: str = "client",
    interface: str | Sequence[str] = ALL_INTERFACES,
    point: str | None = None,
    order: int = 0,
    cap_bytes: int = DEFAULT_CAP_BYTES,
    on_ready: Callable[[], None] | None = None,
    on_tick: Callable[[], None] | None = None,
) -> None:
    """Watches until the duration ends, or SIGINT or SIGTERM comes. It sends nothing, and does not seal the run.

    `on_tick` is called once a second. Call this from the main thread.
    """
    node = node or socket.gethostname()
    signals: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: signals.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    recorder = Recorder(run_dir, f"observe {node}")
    # Beside a load, the window is the load's.
    note_window = recorder.note if capture_role == "client" else lambda facts: None
    try:
        with Observers(run_dir) as observers:
            observers.capture(
                point or node,
                role=capture_role,
                node=node,
                interface=interface,
                order=order,
                cap_bytes=cap_bytes,
                ongoing=True,
            )
            observers.counters(node, role=role)
            observers.wait_ready()
            start_us, start_s, ticks = now_us(), time.monotonic(), 0
            note_window({"window": {"start_us": start_us, "measure_from_us": start_us, "end_us": start_us}})
            if on_ready:
                on_ready()
            while not signals and (duration_s is None or time.monotonic() - start_s < duration_s):
                time.sleep(_POLL_S)
                if time.monotonic() - start_s >= ticks + 1:
                    ticks += 1
                    note_window({"window": {"end_us": now_us()}})
                    if on_tick:
                        on_tick()
            note_window({"window": {"end_us": now_us()}})
        recorder.finish()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
