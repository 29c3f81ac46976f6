"""Sample five-turn episodes with the cache kept between turns, and with each prompt prefilled.

python -m benchmarks.turns [MODEL]
"""

import asyncio
import random
import sys
from time import perf_counter

from benchmarks import results
from covey.contracts import Sampler
from covey.engine.assembly import Engine
from covey.models.source import inspect_model
from covey.types import Request

GROUPS, MEMBERS, TURNS = 2, 4, 5
OPENING, REPLY, OBSERVATION = 100, 16, 32
HORIZON = TURNS * (REPLY + OBSERVATION)


async def play(sampler: Sampler, vocabulary: range, horizon: int) -> None:
    async def episode(group: int, member: int) -> None:
        prompt = tuple(random.Random(group).choices(vocabulary, k=OPENING))
        dice = random.Random(f"{group} {member}")
        for _ in range(TURNS):
            opening = OPENING if horizon else 0
            request = Request(
                prompt,
                dice.getrandbits(32),
                REPLY,
                0,
                shared_prefix_len=opening,
                max_episode_tokens=horizon,
            )
            reply = await sampler.sample(request)
            prompt += (*reply.tokens, *dice.choices(vocabulary, k=OBSERVATION))

    await asyncio.gather(*(episode(g, m) for g in range(GROUPS) for m in range(MEMBERS)))


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    source = inspect_model(model)
    engine = Engine(source, None, longest=OPENING + HORIZON, learns=False)
    seconds = {}
    for name, horizon in (("kept", HORIZON), ("prefilled", 0)):
        sampler, start = engine.exact_sampler(), perf_counter()
        asyncio.run(play(sampler, range(3, len(source.tokenizer)), horizon))
        seconds[name] = perf_counter() - start
    rows = [[name, f"{own:.1f}", f"{own / seconds['kept']:.2f}"] for name, own in seconds.items()]
    print(results.table([["Histories", "Seconds", "Ratio"], *rows]))
    print(results.hardware(), engine.describe()["dtype"], sep=", ")


if __name__ == "__main__":
    main(*sys.argv[1:])
