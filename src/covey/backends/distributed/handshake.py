"""Authentication between the driver and a rank, before either unpickles anything from the other."""

import hmac
import os
import secrets
import socket
import stat
import tempfile
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from pathlib import Path

from covey.errors import InputError

SECRET = "COVEY_RANK_SECRET"
ADVICE = (
    f"Set {SECRET} to the same random text on every node, such as `openssl rand -hex 32` gives."
)
FAILURES = (OSError, EOFError, ValueError, AssertionError, AuthenticationError)
"""What a peer can cause. `answer_challenge` checks a challenge's form with `assert`."""

_SHORTEST_SECRET = 16
_LONGEST_TEMPORARY_FOLDER = 70  # The whole path of a Unix socket may have 103 bytes.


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
    """The secret of ranks on several nodes: from the environment, else from a file in the home."""
    if given := os.environ.get(SECRET):
        if len(given) < _SHORTEST_SECRET:
            raise InputError(f"{SECRET} has fewer than {_SHORTEST_SECRET} characters. {ADVICE}")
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
            f"({path}: {error.strerror}). {ADVICE}"
        ) from None
    if not private or len(secret) < _SHORTEST_SECRET:
        raise InputError(
            f"{path} is no secret: it must be yours, have mode 0600, and hold at least "
            f"{_SHORTEST_SECRET} characters. Delete it, or do without it: {ADVICE}"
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
