"""Running one cache until it is told to stop, with its log on standard error and its samples on standard output."""

from __future__ import annotations

import json
import sys
import threading
import time
from typing import Any

from dnspath.errors import HarnessError
from dnspath.servers.catalog import choose
from dnspath.servers.keeper import leaving_nothing
from dnspath.servers.plan import ServerPlan
from dnspath.servers.process import Server

_LOOK_EVERY_S = 0.1


def _print_sample(server: Server, identity: dict[str, Any]) -> None:
    print(json.dumps({"time_us": time.time_ns() // 1000, **identity, **server.sample()}), flush=True)


def run_in_foreground(plan: ServerPlan, sample_every_s: float) -> None:
    """The first sample says that it answers, and the last comes on SIGINT or SIGTERM."""
    if sys.platform != "linux":
        raise HarnessError("running a cache needs Linux; --print-config works anywhere")
    choice, stopping = choose(plan), threading.Event()
    with leaving_nothing(stopping.set) as folder:
        server = Server("the cache", choice.set_up(plan, folder), folder / "log")
        identity = server.identity()
        server.start()
        with server.log.open(errors="replace") as log:
            try:
                server.wait_ready(give_up=stopping.is_set)
                if not stopping.is_set():
                    print(f"{server} answers on {', '.join(plan.listen)}", file=sys.stderr, flush=True)
                due_s = 0.0
                while server.running and not stopping.is_set():
                    if time.monotonic() >= due_s:
                        _print_sample(server, identity)
                        due_s = time.monotonic() + sample_every_s
                    print(log.read(), end="", file=sys.stderr, flush=True)
                    time.sleep(_LOOK_EVERY_S)
                if not stopping.is_set():
                    raise HarnessError(f"{server} died: it {server.describe_end()}")
                _print_sample(server, identity)
            finally:
                server.stop()
            print(log.read(), end="", file=sys.stderr, flush=True)
