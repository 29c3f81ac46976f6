"""How servers are brought back. No request is sent: each test's preparation plays the server."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from covey.backends.vllm.client import ServerError, ServerTimeout, VllmClient
from covey.backends.vllm.pool import ServerPool, ServerReplica
from covey.errors import InputError, RunError
from covey.runtime import signals

PATIENCE = 120


def replica(process=None, port=9):
    return ServerReplica(VllmClient(f"http://127.0.0.1:{port}", PATIENCE), process)


async def nothing(server):
    pass


class Restarts:
    count = 0

    async def ensure_running(self, *, restart):
        self.count += restart


@pytest.mark.parametrize(("error", "tries"), [(ServerError, 4), (ServerTimeout, 1)])
def test_a_launched_server_that_runs_but_does_not_work_is_restarted(error, tries):
    process, failed = Restarts(), []

    async def fails_until_restarted(server):
        if not process.count:
            failed.append(server)
            raise error("stuck")

    with closing(ServerPool([replica(process)])) as pool:
        pool.prepare(fails_until_restarted)
    assert (len(failed), process.count) == (tries, 1)


def test_a_server_that_hangs_is_given_up_after_two_time_outs():
    tries = []

    async def hangs(server):
        tries.append(server)
        if len(tries) > 2:
            await asyncio.Event().wait()
        raise ServerTimeout("no reply")

    with closing(ServerPool([replica()])) as pool:
        pool.prepare(nothing)
        with pytest.raises(RunError, match=r"(?s)works any more.*no reply"):
            pool.prepare(hangs)


def test_a_server_that_comes_back_during_a_sync_gets_the_newer_weights():
    sound, late, calls = replica(), replica(port=10), []
    withdrawn, has_newer = threading.Event(), threading.Event()
    is_back = threading.Event()

    async def older(server):
        if server is late.server:
            calls.append(server)
            if len(calls) == 1:
                raise ServerError("down")
            is_back.set()
            await asyncio.to_thread(withdrawn.wait, PATIENCE)
            raise InputError("its files are gone")

    async def newer(server):
        if server is late.server:
            has_newer.set()

    with closing(ServerPool([sound, late])) as pool:
        pool.prepare(older)
        assert is_back.wait(PATIENCE)
        pool.prepare(newer)
        withdrawn.set()
        assert has_newer.wait(PATIENCE)


def test_a_stop_reaches_a_sync_on_another_thread():
    begun = threading.Event()

    async def endless(server):
        begun.set()
        await asyncio.Event().wait()

    with (
        ThreadPoolExecutor(1) as thread,
        closing(ServerPool([replica()])) as pool,
        pytest.raises(signals.Terminated),
        signals.on_signals(),
        signals.at_safe_points(),
    ):
        sync = thread.submit(pool.prepare, endless)
        assert begun.wait(PATIENCE)
        signal.raise_signal(signal.SIGTERM)
        sync.result(PATIENCE)
