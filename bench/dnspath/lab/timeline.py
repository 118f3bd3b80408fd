"""Starting and ending faults at their times, beside the load."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from typing import Any

from pyroute2 import NetlinkError

from dnspath.errors import DnspathError
from dnspath.lab.injectors import Action, Injector, prepare
from dnspath.lab.site import Site
from dnspath.results.recorder import now_us

_MEANWHILE_EVERY_S = 0.02


def _do(actions: Iterable[Action]) -> None:
    for action in actions:
        action()


class Timeline:
    """Faults that start at 0 are in force from when this is made. Each has a thread, so none waits for another."""

    def __init__(self, site: Site) -> None:
        self.injectors = [prepare(name, fault, site) for name, fault in site.blueprint.cluster.faults.items()]
        self._times: dict[str, dict[str, int | None]] = {
            injector.name: {"start_us": None, "end_us": None} for injector in self.injectors
        }
        self._problems: list[str] = []
        self._halted = threading.Event()
        self._playing: list[threading.Event] = []
        for injector in self.injectors:
            if not injector.fault.start_s:
                _do(injector.on_start)

    def play(self, start_us: int, end_us: float = math.inf) -> None:
        """No fault starts after `end_us`, though one may end."""
        for injector in self.injectors:
            self._playing.append(threading.Event())
            arguments = (injector, start_us, end_us, self._playing[-1])
            threading.Thread(target=self._play, args=arguments, daemon=True).start()

    def halt(self) -> None:
        self._halted.set()
        for played in self._playing:
            played.wait()

    def _play(self, injector: Injector, start_us: int, end_us: float, played: threading.Event) -> None:
        try:
            self._follow(injector, start_us, end_us)
        except (DnspathError, OSError, NetlinkError) as error:
            self._problems.append(f"the fault {injector.name} failed: {error}")
        finally:
            played.set()
        threading.Event().wait()  # a server that this thread started would die with it

    def _follow(self, injector: Injector, start_us: int, end_us: float) -> None:
        fault, times = injector.fault, self._times[injector.name]
        due_us = start_us + fault.start_s * 1e6
        if fault.start_s:
            if due_us >= end_us or not self._wait_until(due_us):
                return
            _do(injector.on_start)
        times["start_us"] = now_us() if fault.start_s else start_us
        for after_s, action in injector.later:
            if self._wait_until(due_us + after_s * 1e6):
                action()
        if fault.end_s is not None and self._wait_until(start_us + fault.end_s * 1e6, injector.meanwhile):
            _do(injector.on_end)
            times["end_us"] = now_us()

    def _wait_until(self, time_us: float, meanwhile: Action | None = None) -> bool:
        """False if halted first."""
        while (left_s := (time_us - now_us()) / 1e6) > 0:
            if self._halted.wait(min(left_s, _MEANWHILE_EVERY_S) if meanwhile else left_s):
                return False
            if meanwhile:
                meanwhile()
        return not self._halted.is_set()

    def sample_rows(self) -> list[dict[str, Any]]:
        counts = ((injector.name, injector.dropped()) for injector in self.injectors)
        where = {"time_us": now_us(), "node": "lab", "source": "fault", "name": "dropped"}
        return [{**where, "scope": name, "value": dropped} for name, dropped in counts if dropped is not None]

    def facts(self) -> dict[str, Any]:
        described = {
            injector.name: {
                "kind": injector.fault.kind,
                "description": injector.fault.describe(),
                "imitated": injector.fault.imitated,
                **self._times[injector.name],
                "dropped": injector.dropped(),
            }
            for injector in self.injectors
        }
        notes = [
            f"the fault {injector.name} never began: the load ended before {injector.fault.start_s:g} s"
            for injector in self.injectors
            if self._halted.is_set() and injector.fault.start_s and not self._times[injector.name]["start_us"]
        ]
        return {"faults": described, "problems": list(self._problems), "notes": notes}
