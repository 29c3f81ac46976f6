"""Sockets between ranks, and their authentication.

On one machine, nothing listens beyond loopback. Across machines, the driver and a rank each prove
that they know a shared secret before either unpickles anything from the other.
"""

import hmac
import os
import secrets
import socket
import stat
import sys
import tempfile
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path
from typing import Any

from covey.errors import InputError
from covey.runtime.hosts import is_loopback

LOOPBACK = "127.0.0.1"

LOOPBACK_COLLECTIVES = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)
"""Environment variables without which gloo and NCCL listen on the machine's public address."""

# A node that loses power closes no connection. These notice it after a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

SECRET_VARIABLE = "COVEY_RANK_SECRET"
SECRET_ADVICE = (
    f"Set {SECRET_VARIABLE} to the same random text on every node, such as "
    "`openssl rand -hex 32` gives."
)
HANDSHAKE_ERRORS = (OSError, EOFError, ValueError, AssertionError, AuthenticationError)
"""Errors that a peer can cause. `answer_challenge` checks a challenge's form with `assert`."""

_SHORTEST_SECRET = 16
_LONGEST_TEMPORARY_FOLDER = 70  # The whole path of a Unix socket may have 103 bytes.


def listener(address: str, port: int = 0) -> socket.socket:
    """A listening socket for peers that know this machine by `address`. Port 0 is any free one."""
    if is_loopback(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
    )


def open_store(address: str, port: int = 0) -> Any:
    """Start a `TCPStore` on a `listener`. By itself it would listen on every interface."""
    from torch.distributed import TCPStore

    server = listener(address, port)
    port = server.getsockname()[1]
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
    )


def connection(channel: socket.socket) -> Connection:
    """A message connection over a copy of the socket. The caller still closes the original."""
    channel.settimeout(None)
    if channel.family != socket.AF_UNIX:
        channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                channel.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(os.dup(channel.fileno()))


def authenticate(
    peer: Connection, secret: bytes, address: tuple[str, int], *, driver: bool
) -> None:
    """Prove that this end knows `secret`, and require the same of `peer`.

    `address` is the driver's end of the socket, as this process sees it. The keys depend on it, so
    a go-between at another address cannot pass the proofs along. Each direction has its own key,
    so one rank's answer cannot be replayed to another as the driver's.
    """
    host = address[0].removeprefix("::ffff:").partition("%")[0]
    rank_key, driver_key = (
        hmac.digest(secret, f"{prover} {host} {address[1]}".encode(), "sha256")
        for prover in ("rank", "driver")
    )
    if driver:
        deliver_challenge(peer, rank_key)
        answer_challenge(peer, driver_key)
    else:
        answer_challenge(peer, rank_key)
        deliver_challenge(peer, driver_key)


def shared_secret(*, create: bool) -> bytes:
    """The secret of ranks on several nodes: from the environment, or else from ~/.covey."""
    if given := os.environ.get(SECRET_VARIABLE):
        if len(given) < _SHORTEST_SECRET:
            raise InputError(
                f"{SECRET_VARIABLE} has fewer than {_SHORTEST_SECRET} characters. {SECRET_ADVICE}"
            )
        return os.fsencode(given)
    path = Path.home() / ".covey" / "rank-secret"
    try:
        if create and not path.exists():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            # A link appears whole, and never replaces the secret of a run that starts alongside.
            with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
                draft.write(secrets.token_hex(32).encode())
                draft.flush()
                os.link(draft.name, path)
        with path.open("rb") as file:
            private, secret = _is_private(os.fstat(file.fileno())), file.read().strip()
    except OSError as error:
        raise InputError(
            f"Ranks on several nodes need a shared secret, and {socket.gethostname()} has none "
            f"({path}: {error.strerror}). {SECRET_ADVICE}"
        ) from None
    if not private or len(secret) < _SHORTEST_SECRET:
        raise InputError(
            f"{path} is no secret: it must be yours, have mode 0600, and hold at least "
            f"{_SHORTEST_SECRET} characters. Delete it, or do without it: {SECRET_ADVICE}"
        )
    return secret


def private_folder() -> Path:
    """A folder for Unix sockets, which only this user can enter."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_TEMPORARY_FOLDER:
        parent = "/tmp"
    folder = Path(parent, f"covey-ranks-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not (stat.S_ISDIR(status.st_mode) and _is_private(status)):
        raise InputError(
            f"The ranks meet in {folder}, which must be your own folder with mode 0700. Remove it, "
            "or set TMPDIR to another folder."
        )
    return folder


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & 0o077
