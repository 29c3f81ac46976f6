"""Run an agent's episodes on the real endpoint, with given replies in place of a sampler."""

import asyncio
from contextlib import closing

from covey.agents import ChatReply, agent
from covey.config.sections import AgentSettings
from covey.runtime.notices import warning_once
from tests.envs.playing import examples

LONG = 120
QUESTION = [{"role": "user", "content": "Q"}]


def reply(content="hi", finish="stop", **message):
    message = {"role": "assistant", "content": content, **message}
    return ChatReply(message, finish, [1, 2, 3], [4, 5], [-0.5, -1.5], ["h", "é"])


def calling(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return reply("", tool_calls=[{"id": "a1b2c3d4e", "type": "function", "function": function}])


class Replies:
    """Gives or raises each of these in turn, and then the last one again."""

    def __init__(self, *replies):
        self.replies = replies or (reply(),)
        self.requests = []

    async def __call__(self, request):
        self.requests.append(request)
        outcome = self.replies[min(len(self.requests), len(self.replies)) - 1]
        if isinstance(outcome, Exception):
            raise outcome
        return [outcome] * request.n


def run(function, *rows, complete=None, own_loop=False, **settings):
    """The result of one episode for each row. All run at once."""

    async def episodes(loaded):
        answer = complete or Replies()
        return await asyncio.gather(
            *(loaded.run(example, answer, own_loop=own_loop) for example in examples(*rows))
        )

    with warning_once(), closing(agent(AgentSettings(name=function, **settings), "tiny")) as loaded:
        return asyncio.run(episodes(loaded))


def passes(function, **options):
    """Run one episode of a function that asserts, and fail with its traceback."""
    [result] = run(function, **options)
    assert result.error is None, result.error.details or result.error
