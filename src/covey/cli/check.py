"""The command that tries a setup before it is trained."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer


def check(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="CONFIG KEY=VALUE",
            show_default=False,
            help="What `covey train` takes: a config or a recipe, then settings.",
        ),
    ] = None,
) -> None:
    """Try a setup in about a minute, and say what would go wrong."""
    from covey.cli import inputs
    from covey.cli.failures import explained
    from covey.cli.progress import display
    from covey.cli.results import print_checkup

    with explained() as console:
        settings = inputs.for_training(arguments or [])
        with redirect_stdout(sys.stderr), display(console) as progress:
            from covey.training import check as checking

            checkup = checking.check(settings, progress)
        print_checkup(checkup)
