"""Run under `torchrun`: rank 0 becomes the driver, and the other ranks connect to it as workers.

Rank 0's share of the learning goes to a child process, so the loop never waits in a collective.

On one node, ranks connect by a Unix socket in a private folder. On several, they use TCP and a
shared secret. torchrun's store is open to anyone, so it carries only a port, which nothing trusts.
"""

import os
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from threading import Thread, Timer
from typing import Any

from covey.backends.distributed import ROLE_VARIABLE, network, workers
from covey.errors import InputError, RunError
from covey.runtime import rpc
from covey.runtime.notices import WarnOnce

_channels: dict[int, Connection] = {}
"""In the driver, the connection to each other rank."""

_SECONDS_TO_JOIN = 600
_SECONDS_TO_GREET = 10
_SECONDS_TO_RETRY = 30
_SECONDS_BETWEEN_TRIES = 0.2
_MAX_UNAUTHENTICATED = 128
_RANK_BYTES = 4


def join() -> None:
    """Take this process's part in a `torchrun` job. Call this before anything else.

    It returns in a lone process and on rank 0. Other ranks serve the driver, and then exit. Rank 0
    waits here for every rank, so that each will notice rank 0's end, however early that comes.
    """
    role, size = os.environ.get(ROLE_VARIABLE), os.environ.get("WORLD_SIZE", "1")
    if role == "worker":
        raise InputError("Importing your code starts a run. Put that under a `__main__` guard.")
    if role or not size.isdigit() or int(size) < 2:
        return
    if unset := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(
            f"WORLD_SIZE is {size}, but {unset[0]} is not set. Use torchrun, or unset it."
        )
    from torch.distributed import DistError

    os.environ[ROLE_VARIABLE] = "driver"
    rank = int(os.environ["RANK"])
    try:
        if _is_one_node():
            peers = connect_on_one_node(rank, int(size))
        else:
            peers = connect_across_nodes(rank, int(size), address())
    except (OSError, DistError) as error:
        raise RunError(
            f"The {size} ranks did not meet at {address()} ({str(error).splitlines()[0]}). Every "
            "node must run the same command, and reach rank 0's node on any port."
        ) from None
    os.environ.pop(network.SECRET_VARIABLE, None)  # Rewards and tools may run a model's code.
    if rank:
        workers.serve_driver(address(), peers[0])
    _channels.update(peers)


def has_ranks() -> bool:
    """Whether this process is the driver of ranks that `torchrun` has started."""
    join()
    return bool(_channels)


def take_ranks(resources: ExitStack) -> list[rpc.SocketWorker]:
    """The workers for torchrun's ranks from 1 on. Without `torchrun` there are none."""
    join()
    if any(channel.closed for channel in _channels.values()):
        raise InputError("torchrun's ranks serve one run. Give each run a torchrun of its own.")
    ranks = []
    for rank, channel in sorted(_channels.items()):
        ranks.append(rpc.SocketWorker(f"learner rank {rank}", channel))
        resources.callback(ranks[-1].close)
    return ranks


def address() -> str:
    """Where the other ranks find rank 0."""
    return network.LOOPBACK if _is_one_node() else os.environ["MASTER_ADDR"]


def _is_one_node() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]


def connect_on_one_node(rank: int, size: int) -> dict[int, Connection]:
    """Connect by a Unix socket. Returns connections by rank: to all others, or to rank 0."""
    path = network.private_folder() / f"{int(os.environ['MASTER_PORT'])}.sock"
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


def connect_across_nodes(rank: int, size: int, host: str) -> dict[int, Connection]:
    """Connect by TCP to a driver on `host`. Returns the same as `connect_on_one_node`."""
    key = f"covey/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    if rank == 0:
        secret, store = network.shared_secret(create=True), _store(rank, host)
        with network.listener(host) as listener:
            port = str(listener.getsockname()[1])
            return admit(listener, size, secret, lambda: store.set(key, port))
    store = _store(rank, host)
    store.wait([key])  # By then, rank 0 has written any file with the secret.
    secret = network.shared_secret(create=False)
    deadline = time.monotonic() + _SECONDS_TO_RETRY
    while True:
        try:
            address = host, int(store.get(key))
            with socket.create_connection(address, _SECONDS_TO_GREET) as channel:
                return {0: greet(channel, rank, secret)}
        except (*network.HANDSHAKE_ERRORS, OverflowError) as error:
            if time.monotonic() < deadline:  # Someone may have overwritten the port.
                time.sleep(5 * _SECONDS_BETWEEN_TRIES)
            elif isinstance(error, AuthenticationError):
                raise RunError(
                    f"Rank {rank} and rank 0 at {host} do not have the same secret, or something "
                    f"between them translates that address. {network.SECRET_ADVICE}"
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
            network.authenticate(driver, secret, channel.getpeername(), driver=False)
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
    accepted: deque[Connection] = deque()
    warn_once = WarnOnce()

    def check(peer: Connection, address: Any) -> None:
        try:
            if secret is not None:
                network.authenticate(peer, secret, address, driver=True)
            if 0 < (rank := int.from_bytes(peer.recv_bytes(_RANK_BYTES))) < size:
                ranks.setdefault(rank, peer)
        except network.HANDSHAKE_ERRORS as error:
            if isinstance(error, AuthenticationError):
                warning = "Refused a peer with a wrong secret. If it was a rank: %s"
                warn_once("wrong secret", warning, network.SECRET_ADVICE)
        if peer not in list(ranks.values()):
            rpc.hang_up(peer)

    def drop_unauthenticated(keep: int) -> None:
        while len(accepted) > keep:
            if (peer := accepted.popleft()) not in list(ranks.values()):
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
                accepted.append(peer := network.connection(channel))
                Thread(target=check, args=(peer, channel.getsockname()), daemon=True).start()
            drop_unauthenticated(keep=size + _MAX_UNAUTHENTICATED)
    finally:
        drop_unauthenticated(keep=0)
    return ranks


def _store(rank: int, host: str) -> Any:
    """The launcher's store, which rank 0 opens if the launcher has not."""
    from torch.distributed import TCPStore

    port, timeout = int(os.environ["MASTER_PORT"]), timedelta(seconds=_SECONDS_TO_JOIN)
    if rank or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return TCPStore(host, port, timeout=timeout)
    return network.open_store(host, port)
