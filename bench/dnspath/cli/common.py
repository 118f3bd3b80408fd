"""What the commands share: the Typer settings, the parsing of flags, and notes to the user."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TypeVar

import typer

from dnspath.errors import InputError

Value = TypeVar("Value")


def new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )


def parse_flag(flag: str, parse: Callable[[str], Value], text: str) -> Value:
    try:
        return parse(text)
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None


def say(message: str) -> None:
    """Standard output is kept for results."""
    print(message, file=sys.stderr, flush=True)
