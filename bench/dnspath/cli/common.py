"""What the commands share: the Typer settings, and notes to the user."""

from __future__ import annotations

import sys

import typer


def new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def say(message: str) -> None:
    """Standard output is kept for results."""
    print(message, file=sys.stderr, flush=True)
