"""`covey serve`."""

from typing import Annotated

import typer


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a model's folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="Settings, such as out=runs/serve device=cpu."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
) -> None:
    """Serve the Tinker API on the built-in engine. The key is in COVEY_API_KEY."""
    from importlib.util import find_spec

    from covey.cli.failures import explained
    from covey.config.serve import read
    from covey.errors import missing_extra

    with explained():
        settings = read(model, overrides or [])
        if not all(map(find_spec, ("fastapi", "uvicorn", "tinker"))):
            raise missing_extra("covey serve", "serve")
        from covey.serve import server

        server.serve(settings, host, port)
