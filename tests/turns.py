"""Play episodes of several turns on a sampler, and compare them with plain `transformers`."""

import asyncio
import random
from dataclasses import replace

import torch

from covey.types import Request
from tests import engines
from tests.engines import plain_logprobs, trace

OPENINGS = [(0, *range(10, 40)), (0, *range(45, 20, -1))]


def first_turns(members=4, max_episode_tokens=200, **fields):
    return [
        Request(
            shared_prefix,
            10 * group + member,
            6,
            0,
            max_episode_tokens=max_episode_tokens,
            **fields,
        )
        for group, shared_prefix in enumerate(OPENINGS)
        for member in range(members)
    ]


def after(request, completion, observed):
    prompt = (*request.prompt, *completion.tokens, *observed)
    shared_prefix = request.shared_prefix_len or len(request.prompt)
    return replace(
        request, prompt=prompt, seed=request.seed + 1000, shared_prefix_len=shared_prefix
    )


async def at_once(request):
    pass


def play(sampler, firsts, think=at_once, turns=5, longest=15):
    """For each episode, each turn's request and completion."""

    async def episode(request):
        played = []
        for _ in range(turns):
            await think(request)
            played.append((request, await sampler.sample(request)))
            rng = random.Random(request.seed)
            request = after(*played[-1], rng.choices(range(3, 50), k=rng.randint(0, longest)))
        return played

    async def everything():
        return await asyncio.gather(*map(episode, firsts))

    return asyncio.run(everything())


def train_sequence(turns):
    """A whole episode, with the sampled tokens as its targets."""
    last = trace(turns[-1][0].prompt, turns[-1][1].tokens)
    mask = [0] * len(last.tokens)
    for request, completion in turns:
        start, count = len(request.prompt), len(completion.tokens)
        mask[start : start + count] = [1] * count
    sampled = torch.tensor([token for _, completion in turns for token in completion.tokens])
    return replace(last, mask=mask, targets=sampled[:, None])


def assert_plain(folder, built, episodes):
    plain, _ = engines.plain_twin(folder, built)
    for turns in episodes:
        whole = train_sequence(turns)
        expected = plain_logprobs(plain, whole.tokens, whole.mask).gather(1, whole.targets)[:, 0]
        found = torch.cat([completion.logprobs for _, completion in turns])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def distinct_tokens(episodes):
    """Each opening once, and all that follows it in each episode but for the last token."""
    lasts = [turns[-1] for turns in episodes]
    actual = sum(len(r.prompt) - r.shared_prefix_len + len(c.tokens) - 1 for r, c in lasts)
    return actual + sum(map(len, {r.prompt[: r.shared_prefix_len] for r, _ in lasts}))


def sum_of_prefixes(episodes):
    return sum(len(r.prompt) + len(c.tokens) - 1 for turns in episodes for r, c in turns)
