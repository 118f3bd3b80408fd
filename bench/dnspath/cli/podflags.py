"""What `resolve` and `doctor` share: flags that describe a pod."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import typer

from dnspath.errors import InputError

if TYPE_CHECKING:
    from dnspath.scenario.pod import Pod


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def words(values: list[str] | None) -> list[str]:
    """A repeated flag's values, each of which may be a list."""
    return [word for value in values or () for word in value.replace(",", " ").split()]


def pod_from_flags(**values: object) -> Pod:
    from pydantic import ValidationError

    from dnspath.scenario.pod import Pod

    try:
        return Pod.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        detail = error.errors()[0]
        flag = str(detail["loc"][0]).replace("_", "-").replace("options", "option")
        given = "" if detail["type"] == "value_error" else f", not {detail['input']!r:.60}"
        raise InputError(
            f"--{flag}: {detail['msg'].removeprefix('Value error, ').removeprefix('Input ')}{given}"
        ) from None


def print_safely(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
