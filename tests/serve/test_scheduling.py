"""Requests run once, in order, and in bounded memory. These tests need no model."""

import asyncio
import json
from functools import partial

import pytest

from covey.errors import InputError
from covey.serve import scheduling
from covey.serve.limits import StatusError
from covey.serve.scheduling import EngineThread, Futures, Sequencer

MB = 2**20


def refused_with(status):
    return pytest.raises(StatusError, check=lambda error: error.status == status)


class Client:
    def __init__(self, max_bytes=100 * MB):
        self.futures, self.sequencer, self.ran = Futures(max_bytes), Sequencer(), []

    def send(self, number, size=0, reply=b""):
        async def work():
            await asyncio.sleep(0)
            self.ran.append(number)
            if isinstance(reply, Exception):
                raise reply
            return reply

        self.futures.submit(str(number), size, partial(self.sequencer.enqueue, number, work))

    async def result(self, number):
        return (await self.futures.retrieve(str(number), 60)).body


def test_requests_run_by_their_numbers_and_once():
    async def scenario():
        client = Client()
        for number in (3, 2, 3):
            client.send(number, reply=InputError("no") if number == 2 else b"")
        assert await client.futures.retrieve("2", 0.01) is None
        client.send(1)
        await client.result(3)
        client.send(1)
        assert json.loads(await client.result(2)) == {"error": "no", "category": "user"}
        assert client.ran == [1, 2, 3]

    asyncio.run(scenario())


def test_a_number_that_never_comes_is_passed_over_for_good(monkeypatch):
    monkeypatch.setattr(scheduling, "GAP_SECONDS", 0.01)

    async def scenario():
        client = Client()
        client.send(2), client.send(5)
        await client.result(5)
        with pytest.raises(InputError, match="will not run"):
            client.send(1)
        assert client.ran == [2, 5]

    asyncio.run(scenario())


def test_the_queue_and_the_replies_are_bounded_and_a_forgotten_request_never_runs_again():
    async def scenario():
        client, large = Client(max_bytes=5 * MB), bytes(2 * MB)
        client.send(1, 2 * MB, large), client.send(2, 2 * MB, large)
        with refused_with(429):
            client.send(3, 2 * MB, large)
        await client.result(2)
        client.send(3, 2 * MB, large)
        assert await client.result(3) == await client.result(1) == large
        with refused_with(410):  # It went first, having been fetched.
            await client.result(2)
        with pytest.raises(InputError, match="will not run"):
            client.send(2)
        assert client.ran == [1, 2, 3]

    asyncio.run(scenario())


def test_only_cancellable_work_is_dropped_when_nobody_waits_for_it(monkeypatch):
    async def scenario():
        futures, release, ended = Futures(MB), asyncio.Event(), []

        async def work(name):
            try:
                await release.wait()
                return b"done"
            finally:
                ended.append(name)

        def submit(name, **options):
            futures.submit(name, 0, partial(work, name), **options)

        async def until(name):
            while name not in ended:
                await asyncio.sleep(0.001)

        (
            submit("a:learn"),
            submit("a:sample", cancellable=True),
            submit("b:polled", cancellable=True),
        )
        polled = asyncio.create_task(futures.retrieve("b:polled", 60))
        await asyncio.sleep(0)
        monkeypatch.setattr(scheduling, "UNPOLLED_SECONDS", 0.01)
        submit("b:silent", cancellable=True)
        await until("b:silent")
        futures.cancel("a:learn"), futures.abandon("a:")
        await until("a:sample")
        assert ended == ["b:silent", "a:sample"]
        release.set()
        assert (await polled).body == (await futures.retrieve("a:learn", 60)).body == b"done"
        futures.abandon("a:")
        for name in ("a:learn", "a:sample", "b:silent"):
            with refused_with(410):
                await futures.retrieve(name, 60)

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_work_on_the_same_weights_shares_a_turn_but_keeps_nobody_waiting():
    engine, events = EngineThread(), []
    released = []

    async def sample(name):
        events.append(name)
        while not released:
            await asyncio.sleep(0.001)

    async def until(count):
        while len(events) < count:
            await asyncio.sleep(0.001)

    async def scenario():
        def start(key, name):
            return asyncio.create_task(engine.run_batched(key, partial(sample, name)))

        tasks = [start("a", "first")]
        await until(1)
        tasks += [start("a", "joins")]
        await until(2)
        tasks += [
            asyncio.create_task(engine.run_alone(events.append, "learn")),
            start("c", "never"),
        ]
        tasks += [start("a", "late"), start("b", "other"), start("a", "late too")]
        await asyncio.sleep(0.1)
        assert events == ["first", "joins"]
        tasks.pop(3).cancel()
        released.append(True)
        await asyncio.gather(*tasks)

    try:
        asyncio.run(asyncio.wait_for(scenario(), 60))
    finally:
        engine.close()
    assert events == ["first", "joins", "learn", "late", "late too", "other"]
