import textwrap
from typing import Annotated

import typer

from dnspath.cli.common import new_app
from dnspath.errors import InputError

app = new_app()


@app.command()
def scenarios(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Print this one's file, to copy.")] = None,
) -> None:
    """List the bundled scenarios, or print one."""
    from dnspath.scenario.files import bundled_scenarios, load_scenario

    bundled = bundled_scenarios()
    if name is not None:
        if name not in bundled:
            raise InputError(f"{name!r} is not a bundled scenario; choose from {', '.join(bundled)}")
        print(bundled[name].read_text(encoding="utf-8"), end="")
        return
    for title in sorted(bundled, key=lambda title: title != "default"):
        scenario = load_scenario(str(bundled[title]))
        variants = f"Variants: {', '.join(variant.name for variant in scenario.variants)}"
        print(title)
        for text in (scenario.description, variants):
            print(textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False))
    print("\nRun one with `dnspath compare NAME`, or copy it with `dnspath scenarios NAME > mine.yaml`.")
