"""One lookup: a resolver's state machine, connected to real sockets."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from dnspath.engine.channel import Channel, Stream
from dnspath.engine.sockets import Exhausted, dropped_datagrams
from dnspath.engine.trace import Sent
from dnspath.resolver import machine
from dnspath.resolver.machine import Broken, Event, Received, Result, Wait

if TYPE_CHECKING:
    from dnspath.engine.loop import SocketLoop

_MAX_KEPT_EVENTS = 64  # for sockets that the resolver is not listening to; a kernel's buffer is bounded too
_NOT_WAITING = Wait((), float("inf"))


class Lookup:
    """The `Network` that its machine acts on. When `on_done` is called, `result` or `exhausted` says how it ended;
    with neither, it was abandoned."""

    def __init__(self, loop: SocketLoop, pod: int, on_done: Callable[[Lookup], None]) -> None:
        self.loop = loop
        self.pod = pod
        self.on_done: Callable[[Lookup], None] | None = on_done
        self.channels: list[Channel] = []
        self.sent: list[Sent] = []
        self.ids: list[int] = []
        self.wait = _NOT_WAITING
        self.timeouts = 0
        self.troubled = False  # met anything but the replies it asked for
        self.start_s = self.end_s = 0.0
        self.result: Result | None = None
        self.exhausted: str | None = None
        self._kept: list[Received | Broken] = []
        self._machine: machine.Lookup | None = None

    def now_s(self) -> float:
        return monotonic()

    def new_id(self) -> int:
        self.ids.append(self._draw_id())
        return self.ids[-1]

    def _draw_id(self) -> int:
        return int.from_bytes(self.loop.next_id())

    def open_udp(self, server: str, *, connected: bool, all_errors: bool = False) -> int:
        return self._open(Channel(len(self.channels) + 1, server, connected=connected, all_errors=all_errors))

    def open_tcp(self, server: str) -> int:
        return self._open(Stream(len(self.channels) + 1, server))

    def _open(self, channel: Channel) -> int:
        self.channels.append(channel)
        try:
            self.loop.open(self, channel)
        except OSError as error:
            self.loop.close(self, channel)
            self.keep(Broken(channel.number, error.errno or 0))
        return channel.number

    def send(self, channel: int, server: str, *messages: bytes, again: bool = False) -> None:
        through = self.channels[channel - 1]
        if through.sock is None:
            return
        for message in messages:
            time_s = monotonic()
            try:
                try:
                    through.send(server, message)
                except OSError:
                    if message is messages[0]:
                        raise
                    through.send(server, message)  # sendmmsg hides any error but the first's, and glibc sends again
            except OSError as error:
                self.keep(Broken(channel, error.errno or 0))
                return
            self.sent.append(Sent(time_s, channel, through.tcp, server, message, again))

    def close(self, channel: int) -> None:
        self.loop.close(self, self.channels[channel - 1])

    def keep(self, event: Received | Broken) -> None:
        """Notes what the event answers, and holds it until the machine listens to its channel."""
        if isinstance(event, Broken):
            self.troubled = True
            for sent in self.sent:
                if sent.socket == event.channel and sent.reply is None:
                    sent.reply_s, sent.reply = self.now_s(), event.errno
        else:
            for sent in reversed(self.sent):
                if sent.socket == event.channel and sent.is_answered_by(event.server, event.data):
                    sent.reply_s, sent.reply = self.now_s(), event.data
                    break
            else:
                self.troubled = True
                self.loop.ignored_replies += 1
        if len(self._kept) < _MAX_KEPT_EVENTS:
            self._kept.append(event)

    def begin(self, lookup: machine.Lookup) -> None:
        self._machine = lookup
        self.start_s = self.now_s()
        self._resume(None)

    def receive(self, event: Received | Broken) -> None:
        self.keep(event)
        if wanted := self._take_kept():
            self._resume(wanted)

    def time_out(self) -> None:
        self.timeouts += 1
        self.troubled = True
        for channel in self.channels:
            if channel.sock is not None and not channel.tcp and dropped_datagrams(channel.sock):
                self.loop.receive_overflows += 1
        self._resume(None)

    def _take_kept(self) -> Event:
        for index, event in enumerate(self._kept):
            if event.channel in self.wait.channels:
                return self._kept.pop(index)
        return None

    def _resume(self, event: Event) -> None:
        assert self._machine is not None
        try:
            self.wait = self._machine.send(event)
            while self._kept and (event := self._take_kept()):
                self.wait = self._machine.send(event)
        except StopIteration as stop:
            self.result = stop.value
        except Exhausted as trouble:
            self.exhausted = str(trouble)
        else:
            self.loop.watch_deadline(self)
            return
        self.end()

    def end(self) -> None:
        """Also abandons a lookup that is under way."""
        self.end_s = self.now_s()
        if self.sent:
            self.start_s = self.sent[0].time_s
        self.wait, self._machine = _NOT_WAITING, None
        for channel in self.channels:
            self.loop.close(self, channel)
        self.loop.forget(self)
        on_done, self.on_done = self.on_done, None
        if on_done:
            on_done(self)
