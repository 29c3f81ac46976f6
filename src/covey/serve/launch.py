"""Start the server."""

import ipaddress
import logging
import os
import re
import secrets
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import uvicorn

from covey.config.serve import ServeSettings
from covey.errors import InputError


def serve(settings: ServeSettings, host: str, port: int) -> None:
    """Until the process is interrupted."""
    given = os.environ.get("COVEY_API_KEY")
    if given and not re.fullmatch(r"tml-[!-~]+", given):
        raise InputError(
            "COVEY_API_KEY must be tml- followed by a secret in ASCII, with no space or line "
            "break: the SDK sends no other kind. Unset it to have one made."
        )
    key = given or f"tml-{secrets.token_urlsafe(24)}"
    with bound(host, port) as listener, assembled(settings, key) as server:
        listener.listen()
        print(f"Serving {settings.model}. Saved weights are in {settings.out}. For clients:")
        print(f"export TINKER_BASE_URL={url_of(listener)}")
        print(f"export TINKER_API_KEY={'$COVEY_API_KEY' if given else key}", flush=True)
        with suppress(KeyboardInterrupt):
            server.run([listener])


def bound(host: str, port: int) -> socket.socket:
    """Taken before the model loads, so that a port in use costs no wait."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None
    if not ipaddress.ip_address(address[0]).is_loopback:
        logging.getLogger("covey").warning(
            "Other machines can reach this server, and plain HTTP shows them its key. Put it "
            "behind TLS, or use an SSH tunnel."
        )
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def assembled(settings: ServeSettings, key: str) -> Iterator[uvicorn.Server]:
    """With the model loaded, and ready to `run` on a socket."""
    # These bring in torch, which takes seconds. A bad key or port has been reported by now.
    from covey.serve.app import build
    from covey.serve.base import Base
    from covey.serve.service import Service
    from covey.serve.store import Store
    from covey.serve.worker import Worker
    from covey.training.common import job

    store = Store(Path(settings.out).expanduser())
    with job(), closing(Worker()) as worker:
        app = build(Service(Base(settings), store, worker, settings.limits), key)
        # An access log would hold download links, which are as good as a key to their files.
        options = uvicorn.Config(
            app,
            access_log=False,
            http="h11",  # It limits the size of the URL and the headers, and httptools does not.
            log_config=None,
            lifespan="off",
            timeout_keep_alive=120,
            timeout_graceful_shutdown=2,
        )
        yield uvicorn.Server(options)
