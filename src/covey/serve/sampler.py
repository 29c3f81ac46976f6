"""Samples from one set of weights at a time, on the engine's thread."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from covey.engine.memory import MemoryBudget
from covey.engine.sampler import BuiltinSampler
from covey.models.network import CacheCapacity, Policy
from covey.serve.adapter import Adapter
from covey.serve.base import Base
from covey.serve.sampling import Job, PromptScores, write_response
from covey.types import Request, Weights


@dataclass(frozen=True)
class Snapshot:
    """Weights that never change. Requests for those with the same key are batched."""

    key: Hashable
    load: Callable[[], Adapter | None]
    path: str | None = None


class SharedSampler:
    def __init__(self, base: Base) -> None:
        self._base = base
        self._loaded: _Loaded | None = None

    async def run(self, snapshot: Snapshot, job: Job) -> bytes:
        if self._loaded is None or self._loaded.key != snapshot.key:
            self._loaded = None  # Let go of the old weights before preparing the new.
            self._loaded = _Loaded(self._base, snapshot)
        prompt = self._loaded.score_prompt(job)
        completions = await asyncio.gather(*map(self._loaded.sampler.sample, job.requests))
        return write_response(job, completions, prompt)


class _Loaded:
    def __init__(self, base: Base, snapshot: Snapshot) -> None:
        engine, adapter = base.engine, snapshot.load()
        self.key = snapshot.key
        self._network = base.network(adapter.shape if adapter else None)
        self._tensors = adapter.to(engine.device).parameters if adapter else {}
        self._logit_rows = engine.budget.logit_rows
        # Only the plain kernels on a CPU are much slower for places that stay empty.
        costly = engine.device.type == "cpu" and engine.network.kernels.name == "PyTorch"
        budget = _RoomyBudget(**vars(engine.budget), least_rows=8 if costly else 64)
        self.sampler = BuiltinSampler(self._network, base.source, budget, engine.int8)
        self.sampler.load(Weights(0, self._tensors))

    @torch.no_grad()
    def score_prompt(self, job: Job) -> PromptScores:
        """At temperature 1, with no truncation."""
        if not job.scored:
            return PromptScores(torch.empty(0), torch.empty(0, 0).long(), torch.empty(0, 0))
        prompt = job.requests[0].prompt
        features, [nodes] = self._policy.hidden_states([prompt[:-1]])
        targets = torch.tensor(prompt[-job.scored :], device=features.device)[:, None]
        parts = []
        for rows, own in zip(
            nodes[-job.scored :].split(self._logit_rows),
            targets.split(self._logit_rows),
            strict=True,
        ):
            logprobs = self._policy.logits(features[rows]).float().log_softmax(-1)
            top = logprobs.topk(min(job.prompt_top_k, logprobs.shape[1]))
            parts.append((logprobs.gather(1, own)[:, 0], top.indices, top.values))
        return PromptScores(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))

    @cached_property
    def _policy(self) -> Policy:
        return self._network.bind(self._tensors)


@dataclass(frozen=True, kw_only=True)
class _RoomyBudget(MemoryBudget):
    """A cache that fitted only the first requests to arrive would serve the rest one by one."""

    least_rows: int

    def capacity(self, requests: Sequence[Request]) -> CacheCapacity:
        width = 1 << max(len(request.prompt) for request in requests).bit_length()
        spare = range(max(1, self.least_rows - len(requests)))
        others = [replace(requests[0], prompt=(index,) * width) for index in spare]
        return super().capacity([*requests, *others])
