"""The gate: pass, regression or inconclusive, against limits or a baseline. docs/gate.md gives the rules."""

from dnspath.analysis.gate.limits import check_limits
from dnspath.analysis.gate.verdict import Check, Outcome, Verdict

__all__ = ["Check", "Outcome", "Verdict", "check_limits"]
