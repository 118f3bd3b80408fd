"""The workload's entries, and whether a lookup's result was the expected one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dnspath.resolver.machine import AAAA, Outcome, Result
from dnspath.scenario.pod import Pod
from dnspath.scenario.workload import UNIQUE, Name, types_text

if TYPE_CHECKING:
    from dnspath.engine.courses import Step

_NOT_FOUND = (Outcome.NXDOMAIN, Outcome.NODATA)
_ONE_WORD_FOR_NOT_FOUND = ("go", "musl-1.2.3", "system")


@dataclass(slots=True)
class Entry:
    """One name of the mix, under one profile."""

    name: str  # may hold UNIQUE
    name_class: str
    types: tuple[int, ...]
    types_text: str
    expect: str | tuple[str, ...]
    profile: str
    weight: float
    step: Step | None = None  # the first, once the fast path has learned this entry

    @classmethod
    def of(cls, name: Name, profile: str, pod: Pod, share: float = 1) -> Entry:
        outside = name.name_class in ("external", "unique") and "." in name.name
        text = name.name.removesuffix(".") + "." if pod.final_dot and outside else name.name
        return cls(text, name.name_class, name.types, types_text(name.types), name.expect, profile, name.weight * share)

    @property
    def unique(self) -> bool:
        return UNIQUE in self.name

    def judge(self, result: Result) -> tuple[str, bool]:
        """The outcome to record, and whether the lookup failed."""
        outcome = result.outcome
        if outcome == Outcome.ANSWER:
            if isinstance(self.expect, str):
                return outcome.value, self.expect not in ("answer", "any")
            return (outcome.value, False) if self._holds_expected(result) else ("wrong_address", True)
        if outcome not in _NOT_FOUND:
            return outcome.value, True
        wanted = Outcome.NODATA if self._may_lack_aaaa() else self.expect
        alike = self.profile in _ONE_WORD_FOR_NOT_FOUND and wanted in _NOT_FOUND
        return outcome.value, not (wanted in ("any", outcome) or alike)

    def _may_lack_aaaa(self) -> bool:
        if self.types != (AAAA,):
            return False
        return self.expect == "answer" if isinstance(self.expect, str) else not any(":" in a for a in self.expect)

    def _holds_expected(self, result: Result) -> bool:
        """An address family that the expectation does not mention is not judged."""
        families = {":" in address for address in self.expect}
        judged = [address for address in result.addresses if (":" in address) in families]
        return all(address in self.expect for address in judged) and (bool(judged) or self._may_lack_aaaa())


def entries(names: tuple[Name, ...], pod: Pod) -> list[Entry]:
    return [Entry.of(name, profile, pod, share) for name in names for profile, share in pod.profiles.items()]
