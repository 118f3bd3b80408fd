import sys
from typing import Annotated

import typer
from typer.core import TyperCommand

from dnspath.cli.common import new_app, say
from dnspath.errors import InputError

app = new_app()


class _UpToDashes(TyperCommand):
    """Keeps what follows `--` apart, since the scenario before it is optional."""

    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        at = args.index("--") if "--" in args else len(args)
        ctx.obj = args[at + 1 :]
        if not ctx.obj and not {"-h", "--help"} & set(args):
            raise InputError("give the command after --, like: dnspath lab --variant nodelocal -- getent hosts cart")
        return super().parse_args(ctx, args[:at])


@app.command(cls=_UpToDashes)
def lab(
    context: typer.Context,
    scenario: Annotated[
        str, typer.Argument(metavar="[SCENARIO] -- CMD...", help="A YAML file, or a bundled scenario's name.")
    ] = "default",
    variant: Annotated[str | None, typer.Option(metavar="V", help="How to wire it (the scenario's first).")] = None,
) -> None:
    """Build the lab, run a command in its first pod, and exit with the command's code."""
    from dnspath.lab.measure import check, run_command
    from dnspath.scenario.files import choose_variants, load_scenario

    loaded = load_scenario(scenario)
    spec = loaded.run_spec(choose_variants(loaded, [variant] if variant else [])[0], next(loaded.cells()), 1)
    check([spec])
    for name, fault in spec.lab.faults.items() if spec.lab else ():
        say(f"dnspath: fault {name}: {fault.describe()}")
    sys.exit(run_command(spec, context.obj))
