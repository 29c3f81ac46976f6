"""Sockets between ranks. On one machine, nothing listens beyond loopback."""

import os
import socket
import sys
from multiprocessing.connection import Connection
from typing import Any

LOOPBACK = "127.0.0.1"

LOOPBACK_COLLECTIVES = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
)
"""Environment variables without which gloo and NCCL listen on the machine's public address."""

# A node that loses power closes no connection. These notice it after a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def is_loopback(address: str) -> bool:
    """As written, not as resolved: many a node resolves its own name to loopback."""
    return address in ("localhost", "::1") or address.startswith("127.")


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
    """Start a `TCPStore`. Unless it is given a socket, it listens on every interface."""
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
