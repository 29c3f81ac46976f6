"""The two uses of a pool of vLLM servers: as the policy's `Sampler`, and as a teacher's scorer."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covey.backends.replicas import prefix_key
from covey.backends.spec import BackendSpec
from covey.backends.vllm import client, launch
from covey.backends.vllm.client import NAME_PREFIX, BadRequest, Body, ServerError, VllmClient
from covey.backends.vllm.pool import ServerPool, ServerReplica
from covey.backends.vllm.weight_sync import PublishedWeights, WeightPublisher, WeightSync
from covey.config.sections import SamplerSettings
from covey.config.settings import resolve_stages
from covey.errors import InputError
from covey.kernels import hardware
from covey.models.source import ModelSource, PlainModel
from covey.types import Completion, Metrics, Request, Weights

_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.01, 2
_UNLOAD_TIMEOUT = 5
"""Seconds to spend on unloading the last adapter when the run ends."""
_DETOKENIZE_CHUNK = 8192


class VllmSampler:
    """A `Sampler` on vLLM servers. The first `load` launches, contacts and checks the servers."""

    def __init__(self, spec: BackendSpec, resources: ExitStack) -> None:
        _refuse_unsupported(spec)
        settings, source = spec.settings, spec.source
        folder = Path(str(settings.out), ".vllm").expanduser().absolute()
        # A Ray cluster's driver may lack the GPUs that its ranks have.
        device = hardware.choose_device("auto" if settings.device == "cuda" else settings.device)
        dtype, nf4 = hardware.choose_dtype(settings.dtype, device), bool(settings.quantize)
        stop = max((stage.rollout.stop for stage, _ in resolve_stages(settings)), key=len)
        teacher_urls = [url for teacher in settings.teachers for url in teacher.urls]
        self._source = source
        self._requirements = launch.ServerRequirements(
            source, spec.longest, spec.top_logprobs, stop, settings.lora.rank
        )
        self._publisher = WeightPublisher(
            source, settings.lora, settings.sampler, folder, dtype=dtype, nf4=nf4
        )
        resources.callback(self._publisher.close)
        self._weight_sync = WeightSync(self._publisher, self._requirements, teacher_urls)
        self._pool = ServerPool(self._replicas(settings.sampler, folder, resources))
        resources.callback(self._pool.close)
        resources.callback(self._pool.broadcast, self._weight_sync.unload_adapters, _UNLOAD_TIMEOUT)
        self._weights: PublishedWeights | None = None

    def load(self, weights: Weights) -> None:
        """Sync the weights to every server. Weights with no tensors stand for the base model."""
        previous, self._weights = self._weights, None
        published = self._publisher.publish(weights)
        self._pool.prepare(partial(self._weight_sync.sync, published))
        self._weights = published
        if previous:
            self._publisher.delete(previous)

    async def sample(self, request: Request) -> Completion:
        loaded = self._weights and self._weights.version
        if request.version != loaded:
            raise ValueError(f"Weights {request.version} were asked for, not {loaded}.")

        async def call(server: VllmClient) -> Completion:
            reply, body = await self._complete(server, client.sampling_body(request, self._source))
            return client.parse_completion(reply, body, request, self._source)

        return await self._pool.run(call, prefix_key(request))

    async def score(self, tokens: Sequence[int], mask: Sequence[int], temperature: float) -> Tensor:
        if temperature != 1:
            raise InputError("A vLLM server scores only at rollout.temperature = 1.")
        if not any(mask):
            return torch.empty(0)
        return await self._pool.run(partial(self._score, tokens, mask))

    def score_on_each_server(self, tokens: Sequence[int], mask: Sequence[int]) -> dict[str, Tensor]:
        """The masked tokens' log-probabilities from every ready server, by server name."""
        one_at_a_time = asyncio.Lock()  # Two addresses can lead to one server.

        async def score(server: VllmClient) -> Tensor:
            async with one_at_a_time:
                return await self._score(tokens, mask, server)

        return self._pool.broadcast(score)

    def describe(self) -> str:
        """The sampler's line in the start-up summary."""
        names = [replica.server.name for replica in self._pool.replicas]
        where = ", ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"
        how = "by adapter" if self._publisher.as_adapter else "in full"
        return f"vLLM at {where}, synced {how}"

    def metrics(self) -> Metrics:
        """The number of working servers, and of retries since the last call."""
        retries, self._pool.retries = self._pool.retries, 0
        working = sum(replica.error is None for replica in self._pool.replicas)
        return {"vllm/servers": working, "vllm/retries": retries}

    def _replicas(
        self, settings: SamplerSettings, logs: Path, resources: ExitStack
    ) -> list[ServerReplica]:
        """One replica for each of `sampler.urls`, or for each server of `sampler.launch`."""
        source, publisher, timeout = self._source, self._publisher, settings.timeout
        if not settings.launch:
            return [ServerReplica(VllmClient(url, timeout)) for url in dict.fromkeys(settings.urls)]
        names_model = "{model}" in settings.launch or source.name in settings.launch
        keeps_base = publisher.as_adapter and names_model and publisher.is_base_model(source.name)
        variables = self._requirements.variables(
            adapter=publisher.as_adapter, full_model=not keeps_base
        )
        pinned = {"launch": launch.with_revision(settings.launch, source)}
        replicas = []
        for url, command in launch.commands(
            settings.model_copy(update=pinned), source.name
        ).items():
            server = VllmClient(url, timeout)
            process = launch.ServerProcess(command, server, variables, logs, timeout)
            resources.callback(process.stop)
            replicas.append(ServerReplica(server, process))
        return replicas

    async def _score(
        self, tokens: Sequence[int], mask: Sequence[int], server: VllmClient
    ) -> Tensor:
        async with server.scoring_lock:
            reply, body = await self._complete(server, client.scoring_body(tokens, mask))
        return client.parse_scores(reply, body, mask)

    async def _complete(self, server: VllmClient, body: Body) -> tuple[Any, Body]:
        """Post a completion request for the loaded weights. Return the reply and the sent body."""
        weights, held = self._weights, (server.weight_version, server.reloads)
        assert weights is not None
        model = weights.name if weights.adapter else server.model
        body = body | {"model": model, "cache_salt": weights.name}
        reply = await server.post("/v1/completions", body)
        # A restarted server rejects an adapter's name, but silently serves its original full model.
        may_be_reset = not weights.adapter and server.weight_version is not None
        if may_be_reset and (await server.fetch_weight_version(), server.reloads) != held:
            raise ServerError("it no longer holds the weights that it was given")
        return reply, body


class VllmTeacher:
    """Scores tokens on the vLLM servers of one teacher. It needs no flag, and changes no server."""

    def __init__(
        self, urls: Sequence[str], student: ModelSource, timeout: float, resources: ExitStack
    ) -> None:
        self._student = student
        self._root: str | None = None
        self.vocabulary = 0
        """The teacher accepts every token id below this."""
        servers = [VllmClient(url, timeout) for url in dict.fromkeys(urls)]
        self._pool = ServerPool([ServerReplica(server) for server in servers])
        resources.callback(self._pool.close)
        self._pool.prepare(self._check_server)
        # vLLM wants room to sample a token. A server that is down has no context yet.
        self.context = min(server.context for server in servers if server.context) - 1

    async def score(self, tokens: Sequence[int], mask: Sequence[int], temperature: float) -> Tensor:
        """Score at temperature 1 whatever is asked, since vLLM applies no other to a prompt."""
        if not any(mask):
            return torch.empty(0)
        return await self._pool.run(
            lambda server: _teacher_score(server, tokens, mask), hash(tuple(tokens))
        )

    async def _check_server(self, server: VllmClient) -> None:
        """Check that a server has the teacher's original weights and the student's token ids."""
        await server.refresh()
        if (server.weight_version or "").startswith(NAME_PREFIX):
            raise InputError(
                f"{server.name} holds weights that a training run gave it, in place of "
                f"{server.root}'s. Restart it."
            )
        if self._root is None:
            await self._require_same_ids(server)
            self.vocabulary = await self._vocabulary_size(server)
            self._root = self._root or server.root  # Another server may have set it meanwhile.
        if server.root != self._root:
            raise InputError(
                f"{server.name} serves {server.root}, and this teacher is {self._root}. "
                "Start all of its servers with one model."
            )
        if not await _has_lora_enabled(server):
            server.scoring_lock = nullcontext()

    async def _require_same_ids(self, server: VllmClient) -> None:
        """Compare vocabularies by decoding all the student's ids, since a server lists none."""
        tokenizer = self._student.tokenizer
        ids = sorted(tokenizer.get_vocab().values())
        for start in range(0, len(ids), _DETOKENIZE_CHUNK):
            part = ids[start : start + _DETOKENIZE_CHUNK]
            reply = await server.post("/detokenize", {"model": server.model, "tokens": part})
            with client.parsing_reply():
                # Versions of a tokenizer differ in where they put spaces.
                theirs, ours = (
                    "".join(t.split()) for t in (reply["prompt"], tokenizer.decode(part))
                )
            if theirs != ours:
                at = next(i for i, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b)
                raise InputError(
                    f"{server.root} has other token ids than the student, so its scores would mean "
                    f"nothing: it reads {theirs[at : at + 12]!r} where the student reads "
                    f"{ours[at : at + 12]!r}. Choose a teacher with the student's tokenizer."
                )

    async def _vocabulary_size(self, server: VllmClient) -> int:
        """Find the teacher's vocabulary size by bisection. The student's may have more padding."""
        taken, refused = len(self._student.tokenizer) - 1, self._student.vocabulary
        token = refused - 1
        while taken < token:
            try:
                await _teacher_score(server, [0, token], [0, 1])
                taken = token
            except BadRequest:
                refused = token
            token = (taken + refused) // 2
        return taken + 1


async def _teacher_score(server: VllmClient, tokens: Sequence[int], mask: Sequence[int]) -> Tensor:
    body = client.scoring_body(tokens, mask) | {"model": server.model}
    async with server.scoring_lock:
        return client.parse_scores(await server.post("/v1/completions", body), body, mask)


async def _has_lora_enabled(server: VllmClient) -> bool:
    """Whether a server has LoRA enabled. It rejects an empty request if the route exists."""
    try:
        await server.post("/v1/unload_lora_adapter", {})
    except BadRequest:
        return True
    except ServerError as error:
        if error.status is None:
            raise
    return bool(server.adapters)


def _refuse_unsupported(spec: BackendSpec) -> None:
    settings = spec.settings.sampler
    if not (settings.urls or settings.launch):
        raise InputError('sampler.backend = "vllm" needs sampler.urls, or sampler.launch.')
    if spec.routes:
        raise InputError("algorithm.router_replay works only with the built-in sampler.")
    if isinstance(spec.source.module, PlainModel):
        raise InputError('model: vLLM cannot run a plain module. Set sampler.backend = "builtin".')
    for temperature in (sampling.temperature for sampling in spec.samplings):
        if temperature and not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
            raise InputError(
                f"rollout.temperature: vLLM samples at {_MIN_TEMPERATURE} to {_MAX_TEMPERATURE}, "
                f"not at {temperature:g}."
            )
