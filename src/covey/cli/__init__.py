"""The `covey` command."""

from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line. Exits with 0, with 2 for bad input, or with 1 for any other failure."""
    from covey.cli.commands import app

    app(args=arguments, prog_name="covey")
