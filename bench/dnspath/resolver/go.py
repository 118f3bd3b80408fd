"""Go 1.26's own resolver: `LookupIP` for addresses, and `LookupSRV` and its kin for other types."""

from __future__ import annotations

import itertools
import re
from collections.abc import Generator
from functools import lru_cache

from dnspath.resolver import message
from dnspath.resolver.config import ResolverConfig, parse_address
from dnspath.resolver.go_answers import Verdict, judge
from dnspath.resolver.machine import Broken, Event, Lookup, Network, Outcome, Result, ThreadState, Wait
from dnspath.resolver.message import AD, HEADER_SIZE, MAX_NAME_TEXT, QR, RD, TC
from dnspath.resolver.stub import ADDRESS_TYPES, NOT_SENT, REMEMBERED_NAMES, Stub, could_be_address, literal_result

_DATAGRAM_BYTES = 1232
_SAME_MOMENT_S = 0.001  # deadlines this close pass together, so one silence counts as one wait
_LABEL = r"(?!-)[A-Za-z0-9_-]{1,63}(?<!-)"
_is_domain_name = re.compile(rf"\.|(?=.*[^0-9.]){_LABEL}(?:\.{_LABEL})*\.?").fullmatch

Goroutine = Generator[Wait, Event, Verdict]


def _side_by_side(goroutines: list[Goroutine]) -> Generator[Wait, Event, list[Verdict]]:
    """Runs them together, and gives their verdicts in the order in which they finish."""
    verdicts = []
    waits: dict[Goroutine, Wait] = {}
    due, event = goroutines, None
    while True:
        for goroutine in due:
            try:
                waits[goroutine] = goroutine.send(event)
            except StopIteration as stop:
                waits.pop(goroutine, None)
                verdicts.append(stop.value)
        if not waits:
            return verdicts
        deadline_s = min([wait.deadline_s for wait in waits.values()])
        event = yield Wait(tuple([wait.channels[0] for wait in waits.values()]), deadline_s)
        if event is None:
            due = [goroutine for goroutine, wait in waits.items() if wait.deadline_s <= deadline_s + _SAME_MOMENT_S]
        else:
            due = [goroutine for goroutine, wait in waits.items() if event.channel in wait.channels]


def _is_reply_to(data: bytes, query: bytes, wire: bytes, qtype: int) -> bool:
    if len(data) < HEADER_SIZE or data[:2] != query[:2] or not data[2] & QR >> 8 or data[4:6] == b"\0\0":
        return False
    try:
        return message.repeats_question(data, wire, qtype)
    except message.MalformedError:
        return False


class Go(Stub):
    merges_lookups = True
    tells_nodata = False

    def __init__(self, config: ResolverConfig, seed: int | None = None) -> None:
        super().__init__(config)
        self._first_servers = itertools.count() if "rotate" in config.flags else itertools.repeat(0)
        self._flags = RD | AD if "trust-ad" in config.flags else RD
        self._edns_size = _DATAGRAM_BYTES if "edns0" in config.flags else 0
        self._walk = lru_cache(maxsize=REMEMBERED_NAMES)(self._plan_walk)

    def step_cost(self) -> tuple[int, int]:
        return 2, 2

    def candidates(self, name: str) -> tuple[str, ...]:
        return tuple(text for text, wire in self._walk(name) if wire)

    def _plan_walk(self, name: str) -> tuple[tuple[str, bytes | None], ...]:
        bare = name.removesuffix(".") or name
        if len(bare) > MAX_NAME_TEXT or not _is_domain_name(name):
            return ()
        domains = () if name.endswith(".") else self.config.search
        suffixed = [f"{name}.{domain.removesuffix('.')}" for domain in domains]
        texts = [bare, *suffixed] if name.count(".") >= self.config.ndots else [*suffixed, bare]
        return tuple(
            (text, message.encode_name(text if text == "." else text + "."))
            for text in texts
            if len(text) <= MAX_NAME_TEXT and not text.lower().endswith(".onion")
        )

    def lookup(self, network: Network, thread: ThreadState, name: str, types: tuple[int, ...]) -> Lookup:
        for_addresses = types in ADDRESS_TYPES
        if for_addresses and could_be_address(name) and (address := parse_address(name)):
            return literal_result(address, types)
        one_by_one = len(types) == 1 or "single-request" in self.config.flags
        failure = None
        for text, wire in self._walk(name):
            goroutines = [self._ask(network, wire, qtype) for qtype in types]
            if one_by_one:
                verdicts = []
                for goroutine in goroutines:
                    verdicts.append((yield from goroutine))
            else:
                verdicts = yield from _side_by_side(goroutines[::-1])  # Go's scheduler runs the newest first
            if addresses := verdicts[0].addresses + (verdicts[1].addresses if len(verdicts) > 1 else ()):
                return Result(Outcome.ANSWER, addresses)
            for verdict in verdicts:
                flawed_answer = verdict.final and verdict.outcome == Outcome.ERROR
                if not for_addresses and (verdict.outcome == Outcome.ANSWER or flawed_answer):
                    return Result(verdict.outcome)
                # An address lookup reports the bare name's error, and other lookups the last one.
                if failure is None or text == name or flawed_answer or not for_addresses:
                    failure = verdict.outcome
        return Result(failure) if failure else NOT_SENT

    def _ask(self, network: Network, wire: bytes | None, qtype: int) -> Goroutine:
        """Each try has a socket and an id of its own."""
        servers, first_server = self.config.nameservers, next(self._first_servers)
        verdict = Verdict(Outcome.ERROR)
        if wire is None:
            return verdict
        for turn in range(self.config.attempts * len(servers)):
            server = servers[(first_server + turn) % len(servers)]
            query = message.build_query(network.new_id(), wire, qtype, self._flags, self._edns_size)
            by_tcp = "use-vc" in self.config.flags
            reply = yield from self._round_trip(network, server, query, wire, qtype, by_tcp=by_tcp, again=turn > 0)
            if not by_tcp and isinstance(reply, bytes) and reply[2] & TC >> 8:
                reply = yield from self._round_trip(network, server, query, wire, qtype, by_tcp=True, again=False)
            verdict = judge(reply, qtype) if isinstance(reply, bytes) else Verdict(reply)
            if verdict.final:
                break
        return verdict

    def _round_trip(
        self, network: Network, server: str, query: bytes, wire: bytes, qtype: int, *, by_tcp: bool, again: bool
    ) -> Generator[Wait, Event, bytes | Outcome]:
        deadline_s = network.now_s() + self.config.timeout_s
        channel = network.open_tcp(server) if by_tcp else network.open_udp(server, connected=True)
        network.send(channel, server, query, again=again)
        reply: bytes | Outcome | None = None
        while reply is None:
            event = yield Wait((channel,), deadline_s)
            if event is None:
                reply = Outcome.TIMEOUT
            elif isinstance(event, Broken):
                reply = Outcome.UNREACHABLE
            elif _is_reply_to(event.data, query, wire, qtype):
                has_one_question = event.data[4:6] == b"\0\1"
                reply = (event.data if by_tcp else event.data[:_DATAGRAM_BYTES]) if has_one_question else Outcome.ERROR
            elif by_tcp:
                reply = Outcome.ERROR
        network.close(channel)
        return reply
