"""Showing a run as it goes, from what its load has written so far."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from dnspath.results.recorder import now_us, read_load_facts

_BAR_WIDTH = 12
_PLAIN_LINE_EVERY_S = 5


def _describe(run_dir: Path, title: str) -> str:
    facts = read_load_facts(run_dir)
    window, progress = facts.get("window"), facts.get("progress")
    if not window or not progress:
        return f"{title}  {'finishing' if facts.get('workers', {}).get('0', {}).get('scheduled') else 'starting'}"
    share = min(1, max(0, now_us() - window["start_us"]) / max(1, window["end_us"] - window["start_us"]))
    bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
    counts = ", ".join(f"{progress[key]:,} {key}" for key in ("lookups", "stalled", "failed"))
    return f"{title}  [{bar}] {counts}" + (f"; waiting for {progress['in_flight']:,}" if share == 1 else "")


@contextlib.contextmanager
def showing_progress(run_dir: Path, title: str) -> Iterator[None]:
    """One line that changes on a terminal; a line every few seconds in a log."""
    console, done = Console(stderr=True), threading.Event()
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)

    def show() -> None:
        printed_s = time.monotonic()
        while not done.wait(0.25):
            if console.is_terminal:
                live.update(Text(_describe(run_dir, title), no_wrap=True, overflow="ellipsis"), refresh=True)
            elif time.monotonic() - printed_s >= _PLAIN_LINE_EVERY_S:
                printed_s = time.monotonic()
                console.out(_describe(run_dir, title), highlight=False)

    thread = threading.Thread(target=show, daemon=True)
    with live if console.is_terminal else contextlib.nullcontext():
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
