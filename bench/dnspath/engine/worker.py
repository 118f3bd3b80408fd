"""The side of a run that makes the load: the pacer, driven by gevent, reporting to the coordinator."""

from __future__ import annotations

import gc
import os
import socket
import time
from typing import Any

import gevent
from gevent.event import Event
from locust.env import Environment
from locust.runners import WorkerRunner

from dnspath.engine import protocol, system
from dnspath.engine.guards import FAILING_FOR_S
from dnspath.engine.loop import SocketLoop
from dnspath.engine.pacer import Pacer
from dnspath.engine.plan import LoadPlan, OwnTarget
from dnspath.engine.stats import Feed
from dnspath.engine.tally import Tally
from dnspath.engine.target import Target, find_target
from dnspath.engine.usage import Usage, network_identity
from dnspath.errors import DnspathError

_READ = 1  # gevent's flag for an io watcher
_BUSY_EVENTS, _SPIN_S = 32, 0.003
_CLOCKS_AGREE_WITHIN_S = 0.2
_RARE_FULL_COLLECTIONS = (700, 10, 200)  # each walks every stalled lookup, and thousands take a tenth of a second


class Load:
    """One run's load in this process."""

    def __init__(self, environment: Environment, order: dict[str, Any], plan: LoadPlan, target: Target) -> None:
        self.spec, self.target = plan.spec, target
        self.run, self.index = order["run"], order["index"]
        self.started, self.finished = Event(), Event()
        self._environment = environment
        self._loop = SocketLoop(plan.pods, ttl=order["ttl"], reuse_sockets=plan.spec.load.reuse_sockets)
        self._tally = Tally(self.index, plan.spec.load.warmup_s)
        self.pacer = Pacer(plan.spec, target, self._loop, self._tally, self.index, order["workers"])
        self._watcher = gevent.get_hub().loop.io(self._loop.sockets.epoll.fileno(), _READ)
        # At a lower priority it would never run while other users keep gevent busy.
        self._spinner, self._spin_until_s = gevent.get_hub().loop.idle(priority=gevent.get_hub().loop.MAXPRI), 0.0
        self._drained = Event()
        self._crash: str | None = None
        self.has_tasks = False  # their lookups are never due, so no lag shows when the loop is held up
        gc.collect()
        gc.freeze()  # a collection that walks every imported module would show up as latency
        gc.set_threshold(*_RARE_FULL_COLLECTIONS)

    def go(self, start_us: int, lead_s: float) -> None:
        """A worker whose clock disagrees with the coordinator's starts on the message instead, and says by how much."""
        now_s, wall_s = time.monotonic(), time.time()
        offset_us = round((wall_s + lead_s) * 1e6) - start_us
        self._offset_us = offset_us if abs(offset_us) > _CLOCKS_AGREE_WITHIN_S * 1e6 else 0
        start_s = now_s + (start_us + self._offset_us) / 1e6 - wall_s
        self._tally.begin(start_s, start_us + self._offset_us)
        self.pacer.begin(start_s)
        self._usage = Usage()
        self._watcher.start(self._turn)
        gevent.spawn(self._report_until_drained)
        gevent.spawn_later(max(0, start_s - now_s), self.started.set)

    def _turn(self) -> None:
        try:
            self._choose_waker(self.pacer.turn())
        except Exception as error:
            self._crash = f"worker {self.index} crashed: {error!r}"
            raise
        finally:
            if self.pacer.done or self._crash:
                self._watcher.stop()
                self._spinner.stop()
                self._drained.set()

    def _choose_waker(self, events: int) -> None:
        """While gevent watches the epoll, the kernel checks each new socket for a cycle. So a busy loop spins."""
        if events >= _BUSY_EVENTS:
            if not self._spin_until_s:
                self._watcher.stop()
                self._spinner.start(self._turn)
            self._spin_until_s = time.monotonic() + _SPIN_S
        elif self._spin_until_s and time.monotonic() > self._spin_until_s:
            self._spin_until_s = 0.0
            self._spinner.stop()
            self._watcher.start(self._turn)

    def _report_until_drained(self) -> None:
        feed = Feed(self._environment)
        while not self._drained.wait(protocol.REPORT_EVERY_S):
            self._report(feed, final=False)
        self._watcher.close()
        self._spinner.close()
        self.pacer.shut()
        self._report(feed, final=True)
        self.finished.set()

    def _report(self, feed: Feed, *, final: bool) -> None:
        runner = self._environment.runner
        assert runner is not None
        batch, queries = self._tally.take()
        feed.add(batch)
        if final and isinstance(runner, WorkerRunner):
            # Locust waits only half a second for a worker's last statistics, so they go ahead of the final report.
            statistics: dict[str, Any] = {}
            self._environment.events.report_to_master.fire(client_id=runner.client_id, data=statistics)
            runner.send_message("stats", statistics)
        not_started = dict(self._tally.not_started)
        facts = {
            "scheduled": self._tally.recorded + sum(not_started.values()),
            "not_started": not_started,
            "ignored_replies": self._loop.ignored_replies,
            "clock_offset_us": self._offset_us,
            **(self._usage.since_start() if final else {}),
        }
        report = {
            "run": self.run,
            "index": self.index,
            "batch": batch.to_bytes(),
            "queries": queries,
            "in_flight": self.pacer.starter.in_flight,
            "overdue": self.pacer.applications.waiting_since(time.monotonic() - FAILING_FOR_S),
            "facts": facts,
            "problems": self._problems(final=final),
            "stopped_early": self.pacer.stopped_early,
            "final": final,
        }
        runner.send_message(protocol.REPORT, report)

    def _problems(self, *, final: bool) -> list[str]:
        troubles = {
            "ran out of sockets or ports in the middle of lookups": self.pacer.applications.cut_short,
            "dropped replies because its own receive buffer was full": self._loop.receive_overflows,
            "was told to stop before all its lookups had ended, and those count as failed": self.pacer.cut_off,
            "fell behind: its users' tasks held up the socket loop, and that wait reads as latency": (
                final and self.has_tasks and self.pacer.is_often_late
            ),
        }
        crashes = [self._crash] if self._crash else []
        return crashes + [f"worker {self.index} {trouble}" for trouble, count in troubles.items() if count]


class Worker:
    """Answers the coordinator's messages. This process's own target wins over the plan's."""

    def __init__(self, environment: Environment, own_target: OwnTarget) -> None:
        self.load: Load | None = None
        self._environment = environment
        self._own = own_target
        assert environment.runner is not None
        environment.runner.register_message(protocol.PREPARE, self._on_prepare)
        environment.runner.register_message(protocol.GO, self._on_go)
        environment.runner.register_message(protocol.STOP, self._on_stop)
        self._going = False

    def _on_prepare(self, environment: Environment, msg: Any) -> None:
        order = msg.data
        answer: dict[str, Any] = {"run": order["run"], "index": order["index"]}
        try:
            if self.load is None or self.load.run != order["run"]:
                self.load, self._going = self._prepare(order), False
            answer |= {
                "node": os.environ.get("DNSPATH_NODE") or socket.gethostname(),
                "network": network_identity(),
                "target": vars(self.load.target),
            }
        except DnspathError as error:
            answer |= {"error": str(error), "exit_code": error.exit_code}
        assert environment.runner is not None
        environment.runner.send_message(protocol.READY, answer)

    def _prepare(self, order: dict[str, Any]) -> Load:
        self.load = None
        plan = LoadPlan.model_validate_json(order["plan"])
        # A forked worker has only inherited the master's flags, which the web UI may have changed since.
        resolv_conf, nameservers = order["masters_own"]
        if self._own != (resolv_conf, tuple(nameservers)):
            own = {"resolv_conf": self._own[0], "nameservers": self._own[1]}
            plan = plan.model_copy(update={key: value for key, value in own.items() if value})
        target = find_target(plan.spec, plan.resolv_conf, plan.nameservers)
        if "system" in target.profiles:
            system.adopt_resolv_conf(target.resolv_conf)
        return Load(self._environment, order, plan, target)

    def _on_go(self, environment: Environment, msg: Any) -> None:
        if self.load and self.load.run == msg.data["run"]:
            self._going = True
            self.load.go(msg.data["start_us"], msg.data["lead_s"])

    def _on_stop(self, environment: Environment, msg: Any) -> None:
        self.stop(msg.data["drain_s"])

    def stop(self, drain_s: float) -> None:
        if self.load and self._going and not self.load.finished.is_set():
            self.load.pacer.stop(drain_s)

    def drain(self) -> None:
        """For a worker that is ended by itself: its lookups in flight are the slowest, and must not be lost."""
        if self.load and self._going:
            self.stop(protocol.SIGNAL_DRAIN_S)
            self.load.finished.wait()
