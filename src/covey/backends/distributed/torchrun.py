"""Under `torchrun`, rank 0 becomes the driver and the other ranks its workers.

Rank 0's own share of the learning goes to a child process, so the loop never waits in a collective.
"""

import os
from contextlib import ExitStack
from multiprocessing.connection import Connection

from covey.backends.distributed import handshake, network, rendezvous, workers
from covey.errors import InputError, RunError
from covey.runtime import rpc

ROLE = "COVEY_ROLE"
"""In the environment, so that the processes which a rank starts do not take themselves for it."""

_channels: dict[int, Connection] = {}
"""In the driver, its connection to each other rank."""


def join() -> None:
    """Call this first. It returns in a lone process and on rank 0; other ranks serve, then exit.

    Rank 0 waits here for every rank, so that each will notice its end, however early that comes.
    """
    role, size = os.environ.get(ROLE), os.environ.get("WORLD_SIZE", "1")
    if role == "worker":
        raise InputError("Importing your code starts a run. Put that under a `__main__` guard.")
    if role or not size.isdigit() or int(size) < 2:
        return
    if unset := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise InputError(
            f"WORLD_SIZE is {size}, but {unset[0]} is not set. Use torchrun, or unset it."
        )
    from torch.distributed import DistError

    os.environ[ROLE] = "driver"
    rank = int(os.environ["RANK"])
    try:
        if _is_one_node():
            peers = rendezvous.on_one_node(rank, int(size))
        else:
            peers = rendezvous.across_nodes(rank, int(size), address())
    except (OSError, DistError) as error:
        raise RunError(
            f"The {size} ranks did not meet at {address()} ({str(error).splitlines()[0]}). Every "
            "node must run the same command, and reach rank 0's node on any port."
        ) from None
    os.environ.pop(handshake.SECRET, None)  # Rewards and tools may run a model's code.
    if rank:
        workers.serve_driver(address(), peers[0])
    _channels.update(peers)


def has_ranks() -> bool:
    join()
    return bool(_channels)


def take_ranks(resources: ExitStack) -> list[rpc.SocketWorker]:
    """The ranks from 1 on, if there are any."""
    join()
    if any(channel.closed for channel in _channels.values()):
        raise InputError("torchrun's ranks serve one run. Give each run a torchrun of its own.")
    links = [
        rpc.SocketWorker(f"learner rank {rank}", _channels[rank]) for rank in sorted(_channels)
    ]
    for link in links:
        resources.callback(link.close)
    return links


def address() -> str:
    """Where the other ranks find rank 0."""
    return network.LOOPBACK if _is_one_node() else os.environ["MASTER_ADDR"]


def _is_one_node() -> bool:
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]
