"""How ranks that a launcher has started connect to rank 0, the driver.

On one node they use a Unix socket in a private folder. On several they use TCP and a shared secret.
The launcher's store is open to anyone, so it carries only a port number, which nothing trusts.
"""

import logging
import os
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from threading import Event, Thread, Timer
from typing import Any

from covey.backends.distributed import handshake, network
from covey.errors import RunError
from covey.runtime import rpc

_SECONDS_TO_JOIN = 600
_SECONDS_TO_GREET = 10
_SECONDS_TO_RETRY = 30
_SECONDS_BETWEEN_TRIES = 0.2
_MOST_STRANGERS = 128
_RANK_BYTES = 4


def on_one_node(rank: int, size: int) -> dict[int, Connection]:
    """By rank, the driver's connections to all others, or another rank's to the driver."""
    path = handshake.private_folder() / f"{int(os.environ['MASTER_PORT'])}.sock"
    if rank == 0:
        path.unlink(missing_ok=True)
        with socket.create_server(str(path), family=socket.AF_UNIX, backlog=size) as listener:
            try:
                return admit(listener, size, None)
            finally:
                path.unlink(missing_ok=True)
    deadline = time.monotonic() + _SECONDS_TO_JOIN
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as channel:
            if channel.connect_ex(str(path)) == 0:
                return {0: greet(channel, rank, None)}
        time.sleep(_SECONDS_BETWEEN_TRIES)
    raise TimeoutError(f"rank 0 did not open {path}")


def across_nodes(rank: int, size: int, host: str) -> dict[int, Connection]:
    """The same as `on_one_node`, for a driver on `host`."""
    key = f"covey/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    if rank == 0:
        secret, store = handshake.shared_secret(create=True), _store(rank, host)
        with network.listener(host) as listener:
            port = str(listener.getsockname()[1])
            return admit(listener, size, secret, lambda: store.set(key, port))
    store = _store(rank, host)
    store.wait([key])  # By then, rank 0 has written any file with the secret.
    secret = handshake.shared_secret(create=False)
    deadline = time.monotonic() + _SECONDS_TO_RETRY
    while True:
        try:
            address = host, int(store.get(key))
            with socket.create_connection(address, _SECONDS_TO_GREET) as channel:
                return {0: greet(channel, rank, secret)}
        except (*handshake.FAILURES, OverflowError) as error:
            if time.monotonic() < deadline:  # Someone may have overwritten the port.
                time.sleep(5 * _SECONDS_BETWEEN_TRIES)
            elif isinstance(error, AuthenticationError):
                raise RunError(
                    f"Rank {rank} and rank 0 at {host} do not have the same secret, or something "
                    f"between them translates that address. {handshake.ADVICE}"
                ) from None
            else:
                raise ConnectionError(f"{type(error).__name__}: {error!s:.200}") from None


def greet(channel: socket.socket, rank: int, secret: bytes | None) -> Connection:
    """Introduce a rank to the driver. Only a socket in a private folder may go with no `secret`."""
    driver = network.connection(channel)
    timeout = Timer(_SECONDS_TO_GREET, rpc.hang_up, [driver])
    timeout.start()
    try:
        if secret is not None:
            handshake.authenticate(driver, secret, channel.getpeername(), driver=False)
        driver.send_bytes(rank.to_bytes(_RANK_BYTES))
    finally:
        timeout.cancel()
    return driver


def admit(
    listener: socket.socket,
    size: int,
    secret: bytes | None,
    announce: Callable[[], None] = lambda: None,
) -> dict[int, Connection]:
    """Accept ranks 1 to `size - 1`. `announce` is called again and again, to publish the port.

    Each peer is checked on a thread of its own, so that a silent one delays nobody.
    """
    ranks: dict[int, Connection] = {}
    unproven: deque[Connection] = deque()
    warned = Event()

    def check(peer: Connection, address: Any) -> None:
        try:
            if secret is not None:
                handshake.authenticate(peer, secret, address, driver=True)
            if 0 < (rank := int.from_bytes(peer.recv_bytes(_RANK_BYTES))) < size:
                ranks.setdefault(rank, peer)
        except handshake.FAILURES as error:
            if isinstance(error, AuthenticationError) and not warned.is_set():
                warned.set()
                logging.getLogger("covey").warning(
                    "Refused a peer with a wrong secret. If it was a rank: %s", handshake.ADVICE
                )
        if peer not in list(ranks.values()):
            rpc.hang_up(peer)

    def drop_strangers(keep: int) -> None:
        while len(unproven) > keep:
            if (peer := unproven.popleft()) not in list(ranks.values()):
                rpc.hang_up(peer)

    listener.settimeout(_SECONDS_BETWEEN_TRIES)
    deadline = time.monotonic() + _SECONDS_TO_JOIN
    try:
        while len(ranks) < size - 1:
            if time.monotonic() > deadline:
                missing = min(set(range(1, size)) - set(ranks))
                raise TimeoutError(f"rank {missing} did not join in {_SECONDS_TO_JOIN} s")
            announce()
            with suppress(OSError), listener.accept()[0] as channel:
                unproven.append(peer := network.connection(channel))
                Thread(target=check, args=(peer, channel.getsockname()), daemon=True).start()
            drop_strangers(keep=size + _MOST_STRANGERS)
    finally:
        drop_strangers(keep=0)
    return ranks


def _store(rank: int, host: str) -> Any:
    """The launcher's store, which rank 0 opens if the launcher has not."""
    from torch.distributed import TCPStore

    port, timeout = int(os.environ["MASTER_PORT"]), timedelta(seconds=_SECONDS_TO_JOIN)
    if rank or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return TCPStore(host, port, timeout=timeout)
    return network.open_store(host, port)
