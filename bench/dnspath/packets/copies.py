"""One packet seen on several interfaces of a host, before and after NAT, is still one packet."""

from __future__ import annotations

import re
from typing import NamedTuple

from dnspath.packets.text import address_text

COPY_WITHIN_US = 100_000
UNNAMED_COPY_WITHIN_US = 1_000
_HELD_UP_WITHIN_US = 5_000_000  # a queue or an ARP request can hold a packet, and its IP id still tells it from others
_TRANSLATION_KEPT_US = 30_000_000
_MAX_REMEMBERED = 50_000
_MAX_TRAIL = 16
SILENT_HOST = "which sent no reply; a firewall rule or a full conntrack table there would look the same"
_POD_LINK = re.compile(r"veth|cali|lxc|eni|gke|azv")  # how the common network plugins name a pod's link


class Place(NamedTuple):
    """Where on a host a packet was seen."""

    interface: str | None  # None where the file does not say
    direction: str  # "in", "out", or empty if unknown
    link_address: bytes = b""  # tells some unnamed interfaces apart

    @property
    def is_pod_link(self) -> bool:
        return bool(_POD_LINK.match(self.interface or ""))

    @property
    def enters_a_pod(self) -> bool:
        return self.direction == "out" and self.is_pod_link

    @property
    def link(self) -> str:
        """Every pod's link has a name of its own, which would scatter losses that share a place."""
        return "pod-link" if self.is_pod_link else self.interface or "an interface"

    def __str__(self) -> str:
        return f"{self.link} {self.direction}".rstrip()


class Step(NamedTuple):
    place: Place
    server: bytes  # as addressed there
    is_reply: bool


class Trail(list[Step]):
    """Every sight of one packet, and for a query, of its reply before NAT was undone."""

    __slots__ = ("matters",)
    matters: bool  # whether its first sight was of interest


class Verdict(NamedTuple):
    cause: str
    detail: str
    last_seen: str | None = None
    missing_at: str | None = None


class Copies:
    """Keeps the client's view: a query as it was first seen, and the reply that is addressed to match."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, bytes], tuple[int, bytes, Trail]] = {}
        self._translated: dict[bytes, tuple[int, Trail]] = {}
        self._passed_on: set[bytes] = set()  # servers whose queries this host forwards
        self._answered_here: set[bytes] = set()

    def see(
        self, fingerprint: tuple[int, bytes], flow: bytes, server: bytes, is_reply: bool, place: Place, now_us: int
    ) -> tuple[Trail, bool]:
        """The packet's trail, which grows as its copies come, and whether this is its first sight.

        The fingerprint, an IP id and some bytes, is what NAT leaves alone. The flow is what it changes, and is equal
        in both directions.
        """
        step = Step(place, server, is_reply)
        if is_reply and flow in self._translated:
            trail = self._translated[flow][1]
            if len(trail) < _MAX_TRAIL:
                trail.append(step)
            return trail, False
        known = self._seen.get(fingerprint)
        if known and abs(now_us - known[0]) > (_HELD_UP_WITHIN_US if fingerprint[0] else COPY_WITHIN_US):
            known = None
        # A reply that is addressed otherwise on the same side of NAT is another client's, and only looks alike.
        if known and is_reply and flow != known[1] and place.direction == known[2][0].place.direction:
            known = None
        if known and self._is_copy(known[2], place, abs(now_us - known[0])):
            _, first_flow, trail = known
            trail.append(step)
            if not is_reply:
                if flow != first_flow:
                    self._translated[flow] = now_us, trail
                if place.direction == "out" and len(self._passed_on) < _MAX_REMEMBERED:
                    self._passed_on.update((server, trail[0].server))
            return trail, False
        if not is_reply:
            self._translated.pop(flow, None)
        elif place.direction == "out" and len(self._answered_here) < _MAX_REMEMBERED:
            self._answered_here.add(server)
        if len(self._seen) > _MAX_REMEMBERED:
            self._prune(now_us)
        trail = Trail([step])
        trail.matters = False
        self._seen[fingerprint] = now_us, flow, trail
        return trail, True

    def explain(self, trail: Trail) -> Verdict | None:
        """What the copies of an unanswered query show."""
        place, server, is_reply = trail[-1]
        address = address_text(server)
        if is_reply:
            return Verdict(
                "lost_back", f"the reply from {address} came into this host and was not passed on", str(place)
            )
        if place.enters_a_pod:
            return Verdict("never_answered", f"it was handed to the pod at {address}, which sent no reply", str(place))
        if place.direction == "out":
            return Verdict(
                "unknown", f"it left for {address}; capture there too to see which way was lossy", str(place)
            )
        if place.direction == "in" and server in self._passed_on:
            return Verdict("lost_out", f"it came into this host and was not passed on to {address}", str(place))
        if place.direction == "in" and server in self._answered_here:
            return Verdict("never_answered", f"it reached {address} on this host, {SILENT_HOST}", str(place))
        return None

    @staticmethod
    def _is_copy(trail: Trail, place: Place, gap_us: int) -> bool:
        if len(trail) >= _MAX_TRAIL:
            return False
        for step in trail:
            if step.place == place:
                return place.interface is None and gap_us <= UNNAMED_COPY_WITHIN_US
        return True

    def _prune(self, now_us: int) -> None:
        recent = [item for item in self._seen.items() if now_us - item[1][0] <= _HELD_UP_WITHIN_US]
        self._seen = dict(recent[-_MAX_REMEMBERED // 2 :])
        # A translation whose reply has passed is finished with, unless it is a TCP connection's.
        open_ones = [
            (flow, (seen_us, trail))
            for flow, (seen_us, trail) in self._translated.items()
            if now_us - seen_us
            <= (COPY_WITHIN_US if trail[-1].is_reply and not len(flow) % 2 else _TRANSLATION_KEPT_US)
        ]
        self._translated = dict(open_ones[-_MAX_REMEMBERED:])
