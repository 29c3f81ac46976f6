"""vLLM servers as one `Sampler`."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covey.backends.spec import BackendSpec
from covey.backends.vllm import flags, launch, replies
from covey.backends.vllm.pool import Member, Pool
from covey.backends.vllm.server import Fault, Server
from covey.backends.vllm.weight_sync import Edition, Publisher, WeightSync
from covey.errors import InputError
from covey.models.source import PlainModel
from covey.types import Completion, Metrics, Request, Weights

_COLDEST, _HOTTEST = 0.01, 2
_FAREWELL = 5
"""Seconds to spend on unloading the last adapter."""


class VllmSampler:
    """Servers are launched, reached and checked by the first `load`."""

    def __init__(self, needs: BackendSpec, resources: ExitStack) -> None:
        _check(needs)
        self._source = needs.source
        folder = Path(str(needs.settings.out), ".vllm").expanduser().absolute()
        self._publisher = Publisher(needs.source, needs.settings, folder)
        resources.callback(self._publisher.close)
        self._courier = WeightSync(needs, self._publisher)
        self._pool = Pool(_members(needs, self._publisher, folder, resources))
        resources.callback(self._pool.close)
        resources.callback(self._pool.everywhere, self._courier.tidy, _FAREWELL)
        self._edition: Edition | None = None

    def load(self, weights: Weights) -> None:
        """With no tensors, `weights` stands for the starting model."""
        earlier, self._edition = self._edition, None
        edition = self._publisher.publish(weights)
        self._pool.prepare(partial(self._courier.deliver, edition))
        self._edition = edition
        if earlier:
            self._publisher.withdraw(earlier)

    async def sample(self, request: Request) -> Completion:
        loaded = self._edition and self._edition.version
        if request.version != loaded:
            raise ValueError(f"Weights {request.version} were asked for, not {loaded}.")

        async def work(server: Server) -> Completion:
            reply, body = await self._ask(server, replies.sampling_body(request, self._source))
            return replies.completion(reply, body, request, self._source)

        # A group's members and an episode's turns share a prefix, which one server can cache.
        return await self._pool.run(work, hash(request.prompt[: request.shared_prefix_len or None]))

    async def score(self, tokens: Sequence[int], mask: Sequence[int], temperature: float) -> Tensor:
        if temperature != 1:
            raise InputError("A vLLM server scores only at rollout.temperature = 1.")
        if not any(mask):
            return torch.empty(0)
        return await self._pool.run(partial(self._score, tokens, mask))

    def score_everywhere(self, tokens: Sequence[int], mask: Sequence[int]) -> dict[str, Tensor]:
        in_turn = asyncio.Lock()  # Two addresses can lead to one server.

        async def score(server: Server) -> Tensor:
            async with in_turn:
                return await self._score(tokens, mask, server)

        return self._pool.everywhere(score)

    def describe(self) -> str:
        names = [member.server.name for member in self._pool.members]
        where = ", ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"
        return (
            f"vLLM at {where}, synced {'by adapter' if self._publisher.as_adapter else 'in full'}"
        )

    def metrics(self) -> Metrics:
        retries, self._pool.retries = self._pool.retries, 0
        working = sum(member.problem is None for member in self._pool.members)
        return {"vllm/servers": working, "vllm/retries": retries}

    async def _score(self, tokens: Sequence[int], mask: Sequence[int], server: Server) -> Tensor:
        async with server.scoring:
            reply, body = await self._ask(server, replies.scoring_body(tokens, mask))
        return replies.scores(reply, body, mask)

    async def _ask(self, server: Server, body: replies.Body) -> tuple[Any, replies.Body]:
        """The reply, and the body as it was sent."""
        edition, held = self._edition, (server.label, server.reloads)
        assert edition is not None
        model = edition.name if edition.adapter else server.model
        body = body | {"model": model, "cache_salt": edition.name}
        reply = await server.post("/v1/completions", body)
        # A restarted server has forgotten an adapter's name, but answers to its model's as ever.
        must_ask = not edition.adapter and server.label is not None
        if must_ask and (await server.current_label(), server.reloads) != held:
            raise Fault("it no longer holds the weights that it was given")
        return reply, body


def _members(
    needs: BackendSpec, publisher: Publisher, logs: Path, resources: ExitStack
) -> list[Member]:
    settings = needs.settings.sampler
    if not settings.launch:
        return [Member(Server(url, settings.timeout)) for url in dict.fromkeys(settings.urls)]
    # Each switch opens routes that anyone who reaches the port can use, so only what is needed.
    switches = {flags.LORA_UPDATING: "1"} if publisher.as_adapter else {}
    names_model = "{model}" in settings.launch or needs.source.name in settings.launch
    names_model = names_model and publisher.is_start(needs.source.name)
    pinned = flags.with_revision(settings.launch, needs.source)
    settings = settings.model_copy(update={"launch": pinned})
    if not publisher.as_adapter or publisher.changes_start or not names_model:
        switches[flags.DEVELOPMENT_MODE] = "1"
    switches |= flags.stop_switch(needs)
    members = []
    for url, command in launch.commands(settings, needs.source.name).items():
        server = Server(url, settings.timeout)
        process = launch.Process(command, server, switches, logs, settings.timeout)
        resources.callback(process.stop)
        members.append(Member(server, process))
    return members


def _check(needs: BackendSpec) -> None:
    settings = needs.settings.sampler
    if not (settings.urls or settings.launch):
        raise InputError('sampler.backend = "vllm" needs sampler.urls, or sampler.launch.')
    if needs.routes:
        raise InputError("algorithm.router_replay works only with the built-in sampler.")
    if isinstance(needs.source.module, PlainModel):
        raise InputError('model: vLLM cannot run a plain module. Set sampler.backend = "builtin".')
    for heat in (sampling.temperature for sampling in needs.samplings):
        if heat and not _COLDEST <= heat <= _HOTTEST:
            raise InputError(
                f"rollout.temperature: vLLM samples at {_COLDEST} to {_HOTTEST}, not at {heat:g}."
            )
