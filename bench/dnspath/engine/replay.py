"""Handing a lookup from the fast path to its state machine, by replaying what has happened so far."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

from dnspath.engine.channel import Channel
from dnspath.engine.lookup import Lookup
from dnspath.engine.trace import Sent
from dnspath.resolver import machine
from dnspath.resolver.machine import Broken, Received


class PastStep(NamedTuple):
    sent_s: float
    ids: Sequence[bytes]  # one for each of the step's queries
    sent: int  # how many of them left
    events: list[tuple[float, bytes | int]]  # replies, or the errno that a send or a receive gave


class Replayed(Lookup):
    """Its machine runs as ever, but what the fast path has already done is only noted, not done again."""

    def catch_up(self, lookup: machine.Lookup, steps: list[PastStep], sock: Any) -> None:
        """`sock` is the last step's if that is still open, or a share of one."""
        self.troubled = sock is not None and sock.fileno() < 0  # a share must not be kept for reuse
        self._steps, self._sock = steps, sock
        self._ids = deque(int.from_bytes(query_id) for step in steps for query_id in step.ids)
        self._done = deque(
            step.sent_s if index < step.sent else None for step in steps for index in range(len(step.ids))
        )
        self._clock_s: float | None = steps[0].sent_s
        self.begin(lookup)
        for channel, step in enumerate(steps, 1):
            for self._clock_s, event in step.events:
                server = self.channels[channel - 1].server
                self.receive(Broken(channel, event) if isinstance(event, int) else Received(channel, server, event))
        self._clock_s = None

    def now_s(self) -> float:
        return self._clock_s or monotonic()

    def _draw_id(self) -> int:
        return self._ids.popleft() if self._ids else super()._draw_id()

    def _open(self, channel: Channel) -> int:
        if channel.number > len(self._steps):
            return super()._open(channel)
        self.channels.append(channel)
        if channel.number == len(self._steps) and self._sock is not None:
            channel.sock = self._sock
            self.loop.attach(self, channel)
        return channel.number

    def send(self, channel: int, server: str, *messages: bytes, again: bool = False) -> None:
        if not self._done:
            super().send(channel, server, *messages, again=again)
            return
        for message in messages:
            if sent_s := self._done.popleft():
                self.sent.append(Sent(sent_s, channel, False, server, message, again))
            elif not any(isinstance(event, int) for _, event in self._steps[-1].events):
                super().send(channel, server, message, again=again)  # it never left, and no error says why
