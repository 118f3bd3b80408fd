"""Plots of what `dnspath.load` returns. Each is a matplotlib figure, made without pyplot or a display."""

from dnspath.analysis.plots.bars import classes, losses, sweep
from dnspath.analysis.plots.course import timeline
from dnspath.analysis.plots.curves import capacity, latency

__all__ = ["capacity", "classes", "latency", "losses", "sweep", "timeline"]
