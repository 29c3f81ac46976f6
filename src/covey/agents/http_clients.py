"""Prepare this process for the HTTP clients that an agent builds."""

import logging
import os

from covey.agents.endpoint import HOST


def bypass_proxies() -> None:
    """Keep requests to the endpoint, with their keys, away from a proxy that the environment names.

    HTTP clients read these variables when they are built, and child processes inherit them.
    """
    if {"http_proxy", "all_proxy"}.isdisjoint(map(str.lower, os.environ)):
        return
    # Clients differ in which spelling they read, so both get the hosts of either.
    names = ("no_proxy", "NO_PROXY")
    hosts = [host.strip() for name in names for host in os.environ.get(name, "").split(",")]
    exempt = "*" if "*" in hosts else ",".join(dict.fromkeys(filter(None, [*hosts, HOST])))
    os.environ.update(dict.fromkeys(names, exempt))


def hide_late_close_errors() -> None:
    """Keep asyncio from logging a traceback for each client that outlives its event loop.

    An `AsyncOpenAI` that is garbage collected closes itself on whichever loop is running. If its
    own has closed, as after a plain agent's `asyncio.run`, that fails, and nothing is lost.
    """
    logging.getLogger("asyncio").addFilter(_is_no_late_close)


def _is_no_late_close(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    return not ("AsyncClient.aclose()" in message and "Event loop is closed" in message)
