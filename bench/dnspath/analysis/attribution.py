"""Giving each unanswered transmission its cause and place."""

from __future__ import annotations

import pyarrow as pa

from dnspath.results.stored import StoredRun


def attribute(run: StoredRun) -> pa.Table:
    return run.table("losses")
