import asyncio
import threading

from covey.runtime.event_loop import BlockingLoop, EventLoopThread


async def current_thread():
    return threading.current_thread()


def test_each_loop_runs_on_the_thread_that_it_promises():
    background, blocking = EventLoopThread(), BlockingLoop()
    assert background.run(current_thread()).daemon
    assert blocking(current_thread()) is threading.current_thread()
    background.close()
    blocking.close()


def test_closing_cancels_what_is_left_and_may_be_repeated():
    thread = EventLoopThread()
    left = thread.submit(asyncio.Event().wait())
    thread.run(asyncio.sleep(0))
    thread.close()
    thread.close()
    assert left.cancelled() and thread.loop.is_closed()
