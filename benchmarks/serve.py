"""Concurrent sampling through the SDK and `covey serve`, beside the engine called directly.

    python -m benchmarks.serve

Both sides sample the same tokens, from a new adapter, with the same threads. They take turns.
"""

import argparse
import asyncio
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import tinker

from benchmarks.results import hardware, table
from covey.config.settings import LoraSettings
from covey.engine.assembly import Engine
from covey.models.source import inspect_model
from covey.types import Request

Side = Callable[[list[Request]], list[list[int]]]

_RANK = 32
_WAIT = 600


def direct(model: str) -> Side:
    sampler = Engine(inspect_model(model), LoraSettings(rank=_RANK), longest=256).exact_sampler()

    async def together(requests: list[Request]) -> list[list[int]]:
        return [done.tokens for done in await asyncio.gather(*map(sampler.sample, requests))]

    return lambda requests: asyncio.run(together(requests))


@contextmanager
def served(model: str) -> Iterator[Side]:
    os.environ.update(TINKER_TELEMETRY="0", COVEY_API_KEY=f"tml-{secrets.token_hex(16)}")
    command = [sys.executable, "-m", "covey", "serve", model, "--port", "0"]
    with (
        TemporaryDirectory() as out,
        subprocess.Popen([*command, f"out={out}"], stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            assert server.stdout is not None
            line = next(line for line in server.stdout if "TINKER_BASE_URL" in line)
            os.environ["TINKER_BASE_URL"] = line.partition("=")[2].strip()
            with tinker.ServiceClient(api_key=os.environ["COVEY_API_KEY"]) as service:
                creating = service.create_lora_training_client(model, _RANK, train_unembed=False)
                client = creating.result(_WAIT).save_weights_and_get_sampling_client().result(_WAIT)

                def side(requests: list[Request]) -> list[list[int]]:
                    futures = [
                        client.sample(
                            tinker.ModelInput.from_ints(list(request.prompt)),
                            1,
                            tinker.SamplingParams(
                                max_tokens=request.max_tokens, seed=request.seed, stop=[]
                            ),
                        )
                        for request in requests
                    ]
                    return [future.result(_WAIT).sequences[0].tokens for future in futures]

                yield side
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    encode = inspect_model(arguments.model).tokenizer.encode

    def requests(tokens: int) -> list[Request]:
        prompts = (tuple(encode(f"{n} * 12 =")) for n in range(arguments.requests))
        return [Request(p, n, tokens, 0, end_tokens=frozenset()) for n, p in enumerate(prompts)]

    with served(arguments.model) as through_sdk:
        sides = {"engine, directly": direct(arguments.model), "covey serve": through_sdk}
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for tokens in (1, *[arguments.tokens] * arguments.rounds):  # The first only warms up.
            for name, side in sides.items():
                asked, start = requests(tokens), perf_counter()
                sampled = sum(map(len, side(asked)))
                rates[name].append(sampled / (perf_counter() - start))
    medians = {name: median(rounds[1:]) for name, rounds in rates.items()}
    rows = [[n, f"{r:.0f}", f"{r / medians['engine, directly']:.0%}"] for n, r in medians.items()]
    print(f"{arguments.requests} requests of {arguments.tokens} tokens. {hardware()}")
    print(table([["", "Tokens a second", "Share"], *rows]))


if __name__ == "__main__":
    main()
