"""Small pieces of English."""

from __future__ import annotations

from collections.abc import Sequence


def listed(items: Sequence[str], most: int = 4) -> str:
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} others"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def printable(text: str) -> str:
    """Names from the wire may hold anything; control characters must not reach a terminal or an XML file."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
