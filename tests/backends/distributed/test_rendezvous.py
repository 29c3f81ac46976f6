"""Only ranks join, and a rank serves only its driver. Every socket here is the test's own."""

import os
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing import AuthenticationError, Pipe

import pytest

from covey.backends.distributed import network, torchrun
from covey.errors import InputError, RunError

SECRET = b"0123456789abcdef"


@pytest.fixture
def pool(monkeypatch, tmp_path):
    monkeypatch.setattr(torchrun, "_SECONDS_TO_JOIN", 20)
    monkeypatch.setattr(torchrun, "_SECONDS_BETWEEN_TRIES", 0.01)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv(network.SECRET_VARIABLE, raising=False)
    with ThreadPoolExecutor(4) as threads:
        yield threads


@pytest.fixture
def store(monkeypatch):
    """A store such as torchrun's."""
    opened = network.open_store(network.LOOPBACK)
    monkeypatch.setenv("MASTER_PORT", str(opened.port))
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    return opened


def assert_connected(rank, driver):
    rank.send_bytes(b"reply")
    assert driver.recv_bytes() == b"reply"


def test_silent_rude_and_wrong_peers_neither_join_nor_keep_a_rank_out(pool, monkeypatch):
    monkeypatch.setattr(torchrun, "_MAX_UNAUTHENTICATED", 4)
    with network.listener(network.LOOPBACK) as listener, ExitStack() as held:

        def connect():
            return held.enter_context(socket.create_connection(listener.getsockname()))

        admitted = pool.submit(torchrun.admit, listener, 2, SECRET)
        for words in (b"", b"\0", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 12, b"\0\0\0\4\0\0\0\1") * 2:
            connect().sendall(words)
        connect().close()
        with pytest.raises(AuthenticationError):
            torchrun.greet(connect(), 1, b"some other secret")
        rank = torchrun.greet(connect(), 1, SECRET)
        assert_connected(rank, admitted.result()[1])


def test_a_rank_gives_up_on_a_silent_driver(monkeypatch):
    monkeypatch.setattr(torchrun, "_SECONDS_TO_GREET", 0.05)
    with (
        network.listener(network.LOOPBACK) as listener,
        socket.create_connection(listener.getsockname()) as channel,
        pytest.raises(EOFError),
    ):
        torchrun.greet(channel, 1, SECRET)


@pytest.mark.parametrize("seen", [("127.0.0.1", 2), ("127.0.0.2", 1)])
def test_a_proof_that_was_relayed_from_another_address_is_refused(pool, seen):
    ours, theirs = Pipe()
    rank = pool.submit(network.authenticate, theirs, SECRET, seen, driver=False)
    with pytest.raises(AuthenticationError):
        network.authenticate(ours, SECRET, ("127.0.0.1", 1), driver=True)
    assert isinstance(rank.exception(), AuthenticationError)


def test_one_ranks_answer_does_not_pass_for_the_drivers(pool):
    (first, first_end), (second, second_end) = Pipe(), Pipe()
    rank, _ = (
        pool.submit(network.authenticate, end, SECRET, ("127.0.0.1", 1), driver=False)
        for end in (first_end, second_end)
    )
    with first, second:
        first.send_bytes(b"#CHALLENGE#" + bytes(20))
        first.recv_bytes()
        first.send_bytes(b"#WELCOME#")
        second.send_bytes(first.recv_bytes())
        first.send_bytes(second.recv_bytes())
        assert isinstance(rank.exception(), AuthenticationError)


def test_the_store_holds_only_a_port_and_an_overwritten_one_is_put_right(pool, store, tmp_path):
    driver = pool.submit(torchrun.connect_across_nodes, 0, 2, network.LOOPBACK)
    assert int(store.get("covey/0")) < 2**16
    store.set("covey/0", "nonsense")
    assert_connected(torchrun.connect_across_nodes(1, 2, network.LOOPBACK)[0], driver.result()[1])
    assert (tmp_path / ".covey" / "rank-secret").stat().st_mode & 0o777 == 0o600


def test_a_rank_with_no_secret_or_another_is_told_what_to_set(pool, store, monkeypatch):
    monkeypatch.setattr(torchrun, "_SECONDS_TO_RETRY", 0)
    with network.listener(network.LOOPBACK) as listener:
        store.set("covey/0", str(listener.getsockname()[1]))
        driver = pool.submit(torchrun.admit, listener, 2, SECRET)
        for secret in ("", "short", "some other long secret"):
            monkeypatch.setenv(network.SECRET_VARIABLE, secret)
            with pytest.raises((InputError, RunError), match="Set COVEY_RANK_SECRET"):
                torchrun.connect_across_nodes(1, 2, network.LOOPBACK)
        monkeypatch.setenv(network.SECRET_VARIABLE, SECRET.decode())
        assert_connected(
            torchrun.connect_across_nodes(1, 2, network.LOOPBACK)[0], driver.result()[1]
        )


def test_a_secret_that_others_can_read_is_refused(pool, tmp_path):
    assert network.shared_secret(create=True) == network.shared_secret(create=True)
    (tmp_path / ".covey" / "rank-secret").chmod(0o644)
    with pytest.raises(InputError, match="0600"):
        network.shared_secret(create=True)


def test_on_one_node_ranks_meet_in_a_private_folder(pool, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "29500")
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        monkeypatch.setattr(tempfile, "tempdir", short)
        rank = pool.submit(torchrun.connect_on_one_node, 1, 2)
        driver = torchrun.connect_on_one_node(0, 2)
        assert_connected(rank.result()[0], driver[1])
        folder = network.private_folder()
        assert not list(folder.iterdir())

        folder.chmod(0o777)
        with pytest.raises(InputError, match="0700"):
            torchrun.connect_on_one_node(1, 2)
        other = os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: other)
        with pytest.raises(InputError, match="your own"):
            torchrun.connect_on_one_node(1, 2)
