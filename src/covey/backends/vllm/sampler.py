"""The policy's `Sampler` on a pool of vLLM servers."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covey.backends.replicas import prefix_key
from covey.backends.spec import BackendSpec
from covey.backends.vllm import completions, launch, weight_sync
from covey.backends.vllm.client import Body, ServerError, VllmClient
from covey.backends.vllm.completions import RoutedLayers
from covey.backends.vllm.images import complete, without_stray_markers
from covey.backends.vllm.pool import ServerPool, ServerReplica
from covey.backends.vllm.publisher import FullModel, PublishedWeights, WeightPublisher, skeleton
from covey.backends.vllm.requirements import ServerRequirements
from covey.config.sections import SamplerSettings
from covey.config.settings import Settings, resolve_stages
from covey.errors import InputError, RunError
from covey.kernels import hardware
from covey.models.experts import find_experts
from covey.models.source import ModelSource, PlainModel
from covey.types import Completion, ImageSpan, Metrics, Request, TrainSequence, Weights

_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.01, 2
_UNLOAD_TIMEOUT = 5
"""Seconds to spend on unloading the last adapter when the run ends."""


@dataclass(frozen=True, kw_only=True)
class FullWeights(Weights):
    """A snapshot of the whole policy, which has no tensors in this process."""

    model: FullModel


class VllmSampler:
    """A `Sampler` on vLLM servers. The first `load` launches and checks the servers."""

    def __init__(self, spec: BackendSpec, resources: ExitStack, *, sleeps: bool = False) -> None:
        """With `sleeps`, the servers share a learner's GPUs, and are asleep when this returns."""
        _refuse_unsupported(spec)
        settings, source = spec.settings, spec.source
        folder = Path(str(settings.out), ".vllm").expanduser().absolute()
        # A Ray cluster's driver may lack the GPUs that its ranks have.
        device = hardware.choose_device("auto" if settings.device == "cuda" else settings.device)
        dtype, nf4 = hardware.choose_dtype(settings.dtype, device), bool(settings.quantize)
        stop = max((stage.rollout.stop for stage, _ in resolve_stages(settings)), key=len)
        teacher_urls = [url for teacher in settings.teachers for url in teacher.urls]
        self._source = source
        self._requirements = ServerRequirements(
            source,
            spec.longest,
            spec.top_logprobs,
            stop,
            settings.lora.rank,
            routes=spec.routes,
            sleeps=sleeps,
            image=spec.first_image,
        )
        self._routed = _routed_layers(source) if spec.routes else None
        self.publisher = WeightPublisher(
            source, settings.lora, settings.sampler, folder, dtype=dtype, nf4=nf4
        )
        resources.callback(self.publisher.close)
        self._weight_sync = weight_sync.WeightSync(self.publisher, self._requirements, teacher_urls)
        self._pool = ServerPool(self._replicas(settings.sampler, folder, resources))
        resources.callback(self._pool.close)
        resources.callback(self._pool.broadcast, self._weight_sync.unload_adapters, _UNLOAD_TIMEOUT)
        self._weights: PublishedWeights | None = None
        self._starting = True
        self.before_waking: Callable[[], None] = hardware.release_memory
        """Frees the GPU memory that the learner only keeps for reuse."""
        self._asleep = sleeps
        if sleeps:
            self._pool.prepare(self._weight_sync.start_asleep, starting=True)

    def load(self, weights: Weights) -> None:
        """Sync the weights to every server. Weights with no tensors stand for the base model."""
        previous, self._weights = self._weights, None
        if isinstance(weights, FullWeights):
            published = PublishedWeights(weights.version, weights.model.name, None, weights.model)
        else:
            published = self.publisher.publish(weights)
        self._sync(published)
        self._weights = published
        if previous and previous.name != published.name:
            self.publisher.delete(previous)

    def sleep(self) -> None:
        """Free the servers' GPU memory until they are next used, if they share the learner's.

        A server that fails to sleep raises nothing here, so the learner can still save.
        """
        if self._requirements.sleeps and not self._asleep:
            self._asleep = True
            self._pool.broadcast(weight_sync.sleep)

    def leave_awake(self) -> None:
        """Wake the servers that will outlive the run."""
        if self._asleep and not any(replica.process for replica in self._pool.replicas):
            with suppress(RunError):  # The run may be ending because its ranks have died.
                self.before_waking()
                self._pool.broadcast(weight_sync.wake)

    async def sample(self, request: Request) -> Completion:
        loaded = self._weights and self._weights.version
        if request.version != loaded:
            raise ValueError(f"Weights {request.version} were asked for, not {loaded}.")

        async def call(server: VllmClient) -> Completion:
            body = completions.sampling_body(request, self._source)
            if request.images:
                body["prompt"] = without_stray_markers(request.prompt, request.images, self._source)
            reply, body = await self._complete(server, body, request.images)
            return completions.parse_completion(reply, body, request, self._source, self._routed)

        self._wake()
        return await self._pool.run(call, prefix_key(request))

    async def score(
        self,
        tokens: Sequence[int],
        mask: Sequence[int],
        temperature: float,
        images: Sequence[ImageSpan] = (),
    ) -> Tensor:
        if temperature != 1:
            raise InputError("A vLLM server scores only at rollout.temperature = 1.")
        if not any(mask):
            return torch.empty(0)
        self._wake()
        return await self._pool.run(partial(self._score, tokens, mask, images))

    def score_on_each_server(self, sequence: TrainSequence) -> dict[str, Tensor]:
        """The masked tokens' log-probabilities from every ready server, by server name."""
        one_at_a_time = asyncio.Lock()  # Two addresses can lead to one server.

        async def score(server: VllmClient) -> Tensor:
            async with one_at_a_time:
                return await self._score(sequence.tokens, sequence.mask, sequence.images, server)

        self._wake()
        return self._pool.broadcast(score)

    def describe(self) -> str:
        """The sampler's line in the start-up summary."""
        names = [replica.server.name for replica in self._pool.replicas]
        where = ", ".join(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"
        how = "by adapter" if self.publisher.as_adapter else "in full"
        if self._weight_sync.nccl_workers:
            how += " over NCCL"
        if self._requirements.sleeps:
            how += ", asleep while learning"
        return f"vLLM at {where}, synced {how}"

    def metrics(self) -> Metrics:
        """The number of working servers, and of retries since the last call."""
        retries, self._pool.retries = self._pool.retries, 0
        working = sum(replica.error is None for replica in self._pool.replicas)
        return {"vllm/servers": working, "vllm/retries": retries}

    def _sync(self, weights: PublishedWeights) -> None:
        """Wake the servers if they sleep, and bring them to these weights."""
        if self._asleep:
            self.before_waking()
            self._asleep = False
        self._pool.prepare(
            partial(self._weight_sync.sync, weights),
            partial(self._weight_sync.sync_together, weights),
            starting=self._starting,
        )
        self._starting = False

    def _wake(self) -> None:
        """It may block an event loop, since no request is pending while the servers sleep."""
        if self._asleep and self._weights:
            self._sync(self._weights)

    def _replicas(
        self, settings: SamplerSettings, logs: Path, resources: ExitStack
    ) -> list[ServerReplica]:
        """One replica for each of `sampler.urls`, or for each server of `sampler.launch`."""
        source, publisher, timeout = self._source, self.publisher, settings.timeout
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
        self,
        tokens: Sequence[int],
        mask: Sequence[int],
        images: Sequence[ImageSpan],
        server: VllmClient,
    ) -> Tensor:
        body = completions.scoring_body(tokens, mask)
        async with server.scoring_lock:
            reply, body = await self._complete(server, body, images)
        return completions.parse_scores(reply, body, mask)

    async def _complete(
        self, server: VllmClient, body: Body, images: Sequence[ImageSpan]
    ) -> tuple[Any, Body]:
        """Post a completion request for the loaded weights. Return the reply and the sent body."""
        weights, version, reloads = self._weights, server.weight_version, server.reloads
        assert weights is not None
        model = weights.name if weights.adapter else server.model
        body = body | {"model": model, "cache_salt": weights.name, "return_weight_versions": True}
        reply = await complete(server, body, images, self._source)
        if server.weight_version is None:
            return reply, body  # Without development mode, its full weights cannot change.
        # A restarted server rejects an adapter's name, but silently serves its original full model.
        versions = completions.weight_versions(reply)
        if not versions and not weights.adapter:
            versions = {str(await server.fetch_weight_version())}
        if versions and (versions != {version} or server.reloads != reloads):
            raise ServerError("it no longer holds the weights that it was given")
        return reply, body


def samples_ahead(settings: Settings) -> bool:
    return any(stage.rollout.max_staleness for stage, _ in resolve_stages(settings))


def _routed_layers(source: ModelSource) -> RoutedLayers:
    """Find the blocks that have experts. vLLM numbers each by the one number in its name."""
    found = find_experts(skeleton(source, None))
    if not found:
        raise InputError(
            f"algorithm.router_replay: {source.name} is no mixture of experts with fused experts. "
            "Set it to false."
        )
    indices = [int(re.findall(r"\.(\d+)\.", name)[0]) for name in found]
    return RoutedLayers(indices, max(len(experts.down_proj) for experts in found.values()))


def _refuse_unsupported(spec: BackendSpec) -> None:
    settings = spec.settings.sampler
    if not (settings.urls or settings.launch):
        raise InputError('sampler.backend = "vllm" needs sampler.urls, or sampler.launch.')
    if settings.sleep and samples_ahead(spec.settings):
        raise InputError(
            "sampler.sleep has the servers and the learner take turns, and rollout.max_staleness "
            "has them work at once. Set one of them to 0 or false."
        )
    if isinstance(spec.source.module, PlainModel):
        raise InputError('model: vLLM cannot run a plain module. Set sampler.backend = "builtin".')
    for temperature in (sampling.temperature for sampling in spec.samplings):
        if temperature and not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
            raise InputError(
                f"rollout.temperature: vLLM samples at {_MIN_TEMPERATURE} to {_MAX_TEMPERATURE}, "
                f"not at {temperature:g}."
            )
